"""Simulates one machine, which is a `Network` and a `Runtime` for the nodes on it."""

import asyncio
import errno
import itertools
import socket
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar, Unpack

from peergrad.p2p._base._address import Address, Addresses, is_wildcard, socket_address
from peergrad.p2p._muxer._yamux_stream import StreamContext, YamuxStream
from peergrad.p2p._node._node import AsyncNode
from peergrad.p2p._node._options import NodeOptions
from peergrad.p2p._transport._network import Listener, SimulatedNetwork
from peergrad.p2p.testing._loop import Process
from peergrad.p2p.testing._tcp import Endpoint, Link, Port
from peergrad.p2p.testing._workers import run_as_worker
from peergrad.utils import Runtime, wait_at_most

T = TypeVar("T")

# TCP sends an unanswered SYN again after this long.
SYN_RETRY_SECONDS = 1.0
# Hosts' clocks start up to this far apart, so that comparing them fails loudly.
MAX_CLOCK_OFFSET_SECONDS = 10_000.0
# Wall clocks show 1 January 2020, UTC, when a run begins.
START_DATE = 1_577_836_800.0
LOOPBACK = "127.0.0.1"

_current_host: ContextVar["Host | None"] = ContextVar("current_host", default=None)


def current_host() -> "Host | None":
    """Returns the host that the running code belongs to, or None for the test's own code."""
    return _current_host.get()


@dataclass
class _Dial:
    """Stands for a SYN that is sent again and again. It keeps a hole open in the sender's NAT."""

    host: "Host"
    protocol: asyncio.BufferedProtocol
    port: int
    is_connected: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Internet:
    """Holds what the hosts of one simulation share."""

    random: Random
    new_stream: Callable[["Host", StreamContext, int, bool], YamuxStream]
    needs_admission: bool = False
    names: dict[str, str] = field(default_factory=lambda: {"localhost": LOOPBACK})
    hosts: dict[str, "Host"] = field(default_factory=dict)
    dials: dict[tuple[Port, Port], _Dial] = field(default_factory=dict)
    """The keys say where they seem to come from, and where they go."""


class Host(SimulatedNetwork):
    """`Simulation.add_host` makes one. The settings of its link may be changed at any time.

    A segment takes the sum of both hosts' `delay`, and up to the sum of their `jitter` more, in
    seconds. `bandwidth` is in bytes a second, each way, shared by all the host's connections.
    `loss` is the part of the packets that its link drops, each way, which slows each connection as
    it would TCP's. `bytes_sent` and `bytes_received` count what has crossed the link.

    Work for a worker thread runs on the loop, by default at its next turn. With an `offload_delay`,
    it takes up to that many seconds, and runs at a random moment of them. Like a thread, it then
    runs even if the task that waits for it has been cancelled.
    """

    def __init__(self, internet: Internet, ip: str, *, behind_nat: bool, keeps_ports: bool) -> None:
        self.ip = ip
        self.delay = self.jitter = self.loss = self.offload_delay = 0.0
        self.bandwidth = float("inf")
        self.bytes_sent = self.bytes_received = 0
        offset = internet.random.uniform(0, MAX_CLOCK_OFFSET_SECONDS)
        worker_random = Random(offset)  # It is apart, so that delays move no other draw.
        self.runtime = Runtime(
            clock=lambda: asyncio.get_running_loop().time() + offset,
            wall_clock=lambda: asyncio.get_running_loop().time() + START_DATE,
            random=Random(internet.random.getrandbits(64)),
            offload=lambda function: run_as_worker(function, self.offload_delay, worker_random),
        )
        self._internet = internet
        self._behind_nat = behind_nat
        self._keeps_ports = keeps_ports or not behind_nat
        context = Context()
        context.run(_current_host.set, self)
        self._process = Process(context)
        self.access_link = Link(self, self._process, internet.random)
        self._crashed = False
        self._ports = (1024 + each % (2**16 - 1024) for each in itertools.count())
        self._listeners: dict[int, Callable[[], asyncio.BufferedProtocol]] = {}
        self._loopback_ports: set[int] = set()
        self._nodes: list[AsyncNode] = []

    @property
    def frozen(self) -> bool:
        return self._process.frozen

    @property
    def nodes(self) -> tuple[AsyncNode, ...]:
        """These are the nodes that `start_node` has made, oldest first, closed or not."""
        return tuple(self._nodes)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs `coroutine` on this host: it, and all that it starts, stops when the host does."""
        return asyncio.get_running_loop().create_task(
            coroutine, context=self._process.new_context()
        )

    async def start_node(
        self, initial_peers: Addresses = (), **options: Unpack[NodeOptions]
    ) -> AsyncNode:
        """Starts a node that listens on this host. The simulation closes it in the end."""
        defaults: NodeOptions = {"network": self, "runtime": self.runtime}
        if not self.needs_admission:
            defaults["listen"] = "0.0.0.0:0"
        node = AsyncNode(initial_peers, **(defaults | options))
        self._nodes.append(node)
        return await self.spawn(node.start())

    def freeze(self) -> None:
        """Stops the host's tasks and timers, as SIGSTOP would. Its connections stay open."""
        self._process.frozen = True

    def thaw(self) -> None:
        if not self._crashed:
            self._process.thaw()
            self.access_link.retry_deliveries()

    def crash(self) -> None:
        """Stops the host for good, as SIGKILL would: its connections and ports close."""
        self.freeze()
        self._crashed = True
        self._listeners.clear()
        self.reset_connections()

    def reset_connections(self, other: "Host | None" = None) -> None:
        """Resets the connections with `other`, or all of them. They can be made again."""
        for endpoint in list(self.access_link.endpoints):
            if other is None or other.access_link is endpoint.other.link:
                endpoint.reset(ConnectionResetError("connection reset by peer"))

    async def listen(
        self, address: Address, make_protocol: Callable[[], asyncio.BufferedProtocol]
    ) -> Listener:
        if not (is_wildcard(address) or address.host in (self.ip, LOOPBACK)):
            raise OSError(errno.EADDRNOTAVAIL, f"this host is {self.ip}")
        port = address.port or self._free_port()
        if port in self._listeners:
            raise OSError(errno.EADDRINUSE, "the port is taken")
        self._listeners[port] = make_protocol
        if address.host == LOOPBACK:
            self._loopback_ports.add(port)

        def close() -> None:
            self._listeners.pop(port, None)
            self._loopback_ports.discard(port)

        ip = self.ip if is_wildcard(address) else address.host
        return Listener(addresses=(socket_address(ip, port),), close=close)

    async def dial(
        self, address: Address, protocol: asyncio.BufferedProtocol, *, source: Address | None = None
    ) -> None:
        dial = _Dial(self, protocol, source.port if source else self._free_port())
        ip = self._internet.names.get(address.host, address.host)
        if ip == LOOPBACK:
            await self._dial_loopback(dial, address.port)
            return
        route = self._seen_as(dial.port), (ip, address.port)
        if self._internet.dials.setdefault(route, dial) is not dial:
            raise OSError(errno.EADDRNOTAVAIL, "the same dial is under way")
        try:
            while True:
                await self._try(dial, *route)
                if await wait_at_most(SYN_RETRY_SECONDS, dial.is_connected.wait()):
                    return
        finally:
            del self._internet.dials[route]

    def __repr__(self) -> str:
        return f"<Host {self.ip}>"

    # These serve the simulation, and the nodes on the host.

    def revive(self) -> None:
        """Thaws the host though it has crashed, since its tasks must run in order to end."""
        self._crashed = False
        self.thaw()

    @property
    def needs_admission(self) -> bool:
        return self._internet.needs_admission

    def resolve_name(self, name: str) -> list[str]:
        if name not in self._internet.names:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [self._internet.names[name]]

    def new_stream(self, context: StreamContext, stream_id: int, is_outbound: bool) -> YamuxStream:
        return self._internet.new_stream(self, context, stream_id, is_outbound)

    def _free_port(self) -> int:
        """A host that runs for weeks comes round to its first ports again."""
        return next(port for port in self._ports if port not in self._listeners)

    async def _dial_loopback(self, dial: _Dial, port: int) -> None:
        await asyncio.sleep(0)
        if (make_protocol := self._listeners.get(port)) is None:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "connection refused")
        _connect(dial, (LOOPBACK, dial.port), _Dial(self, make_protocol(), port), (LOOPBACK, port))

    def _has_path_to(self, other: "Host") -> bool:
        return self.access_link.reaches(other.access_link) and other.access_link.reaches(
            self.access_link
        )

    def _can_dial(self, target: "Host") -> bool:
        is_exposed = target is self or not target._behind_nat  # noqa: SLF001
        return is_exposed and self._has_path_to(target)

    def _seen_as(self, port: int) -> Port:
        ip = _nat_address(self.ip) if self._behind_nat else self.ip
        return ip, port if self._keeps_ports else self._internet.random.randrange(1024, 2**16)

    async def _try(self, dial: _Dial, ours: Port, theirs: Port) -> None:
        """Sends one SYN. It meets the peer's own, or a listener, or nothing."""
        dials, target = self._internet.dials, self._internet.hosts.get(theirs[0])
        if (crossing := dials.get((theirs, ours))) and self._has_path_to(crossing.host):
            await asyncio.sleep(2 * (self.delay + crossing.host.delay))
            if dials.get((theirs, ours)) is crossing and not dial.is_connected.is_set():
                _connect(dial, ours, crossing, theirs)
        elif target is not None and self._can_dial(target):
            await asyncio.sleep(2 * (self.delay + target.delay))
            if dial.is_connected.is_set():
                return
            make_protocol = target._listeners.get(theirs[1])  # noqa: SLF001
            is_local = theirs[1] in target._loopback_ports  # noqa: SLF001
            if make_protocol is None or self._crashed or is_local:
                raise ConnectionRefusedError(errno.ECONNREFUSED, "connection refused")
            _connect(dial, ours, _Dial(target, make_protocol(), theirs[1]), theirs)


def _connect(one: _Dial, one_seen_as: Port, other: _Dial, other_seen_as: Port) -> None:
    ours = Endpoint(one.host.access_link, one.protocol, (one.host.ip, one.port), other_seen_as)
    theirs = Endpoint(
        other.host.access_link, other.protocol, (other.host.ip, other.port), one_seen_as
    )
    ours.other, theirs.other = theirs, ours
    for dial, endpoint in (other, theirs), (one, ours):
        endpoint.open()
        dial.is_connected.set()


def _nat_address(ip: str) -> str:
    return "100." + ip.partition(".")[2]
