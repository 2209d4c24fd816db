"""Runs a seeded world of hosts on virtual time."""

import asyncio
import itertools
from collections.abc import Coroutine, Iterable
from functools import partial
from ipaddress import IPv4Address
from random import Random
from typing import Any, TypeVar

from peergrad.p2p._base._address import Address
from peergrad.p2p.testing._host import Host, Internet
from peergrad.p2p.testing._loop import VirtualTimeLoop
from peergrad.p2p.testing._writes import WatchedStream, WriteHook, WriteHooks
from peergrad.utils import UsageError, deadline, require_number

T = TypeVar("T")

_FIRST_IP = IPv4Address("10.64.0.1")


class Simulation:
    """The same seed and the same program give the same run.

    ```py
    async def main(simulation):
        first = await simulation.add_host().start_node()
        second = await simulation.add_host(delay=0.05).start_node(first.addresses)
        return await second.ping(first.peer_id)

    simulation = Simulation(seed=1)
    simulation.run(main(simulation))
    ```

    No stranger can reach it, so its nodes need no secret. With `needs_admission`, they listen and
    refuse as they would on a real network.
    """

    def __init__(self, *, seed: int = 0, needs_admission: bool = False) -> None:
        self.seed = seed
        self.random = Random(seed)
        self._hooks = WriteHooks()
        self._internet = Internet(
            Random(self.random.getrandbits(64)),
            partial(WatchedStream, self._hooks),
            needs_admission,
        )
        self._ips = (str(_FIRST_IP + offset) for offset in itertools.count())

    @property
    def now(self) -> float:
        """So many virtual seconds have passed since the run began."""
        return asyncio.get_running_loop().time()

    @property
    def hosts(self) -> tuple[Host, ...]:
        return tuple(self._internet.hosts.values())

    @property
    def names(self) -> dict[str, str]:
        """It maps each host name to its IP address. Add to it, or change it, at any time."""
        return self._internet.names

    def add_host(
        self,
        *,
        delay: float = 0.001,
        jitter: float = 0.0,
        loss: float = 0.0,
        bandwidth: float | None = None,
        offload_delay: float = 0.0,
        behind_nat: bool = False,
        keeps_ports: bool = True,
        ip: str | None = None,
    ) -> Host:
        """Adds a machine; see `Host` for the units.

        One behind NAT can dial, but not be dialled. A hole can be punched if the NAT `keeps_ports`,
        and not if it picks a random one for each connection. By default its `ip` is private.
        """
        if ip is None:
            ip = next(each for each in self._ips if each not in self._internet.hosts)
        elif Address(kind="ip4", host=ip, port=0).is_loopback or ip in self._internet.hosts:
            raise UsageError(f"the address {ip} is taken; give each host one of its own")
        if (loss := require_number("loss", loss, allow_zero=True)) >= 1:
            raise UsageError(f"loss is a part of the packets, such as 0.01, and not {loss!r}")
        host = Host(self._internet, ip, behind_nat=behind_nat, keeps_ports=keeps_ports)
        host.delay = require_number("delay", delay, allow_zero=True)
        host.jitter = require_number("jitter", jitter, allow_zero=True)
        host.loss = loss
        host.offload_delay = require_number("offload_delay", offload_delay, allow_zero=True)
        if bandwidth is not None:
            host.bandwidth = require_number("bandwidth", bandwidth)
        self._internet.hosts[ip] = host
        return host

    def change_address(self, host: Host) -> None:
        """Gives a host, and its NAT, a new address. Its open connections go silent for good."""
        host.ip = next(self._ips)
        self._internet.hosts = {each.ip: each for each in self.hosts}
        host.access_link.strand()

    def block(self, source: Host, target: Host) -> None:
        """Holds back all that `source` sends to `target`, but not the reverse, until `heal`."""
        source.access_link.block(target.access_link)

    def partition(self, one_side: Iterable[Host], other_side: Iterable[Host]) -> None:
        """Blocks every path between the two sides, both ways."""
        for one, other in itertools.product(one_side, other_side):
            self.block(one, other)
            self.block(other, one)

    def heal(self) -> None:
        """Opens every blocked path."""
        for host in self._internet.hosts.values():
            host.access_link.unblock_all()
            host.access_link.retry_deliveries()

    def watch_writes(
        self, *, before: WriteHook | None = None, after: WriteHook | None = None
    ) -> None:
        """Has hooks called around each write on a stream, in place of any earlier ones.

        A hook may crash, freeze or cut off any host. If it stops the sender, the writing task
        stops on the spot. What `before` does to the sender keeps the write from leaving. Whatever
        `after` does to the sender, the write still arrives, unless it goes through a relay.
        """
        self._hooks.before, self._hooks.after = before, after

    def run(self, main: Coroutine[Any, Any, T], *, max_seconds: float | None = 6 * 3600) -> T:
        """Runs `main` on a `VirtualTimeLoop`, then closes the hosts' nodes.

        Heartbeats keep a hung swarm's clock going, so a run fails after `max_seconds`.
        """

        async def run_with_limit() -> T:
            async with deadline(max_seconds, f"still running after {max_seconds} virtual s"):
                return await main

        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            try:
                return runner.run(run_with_limit())
            except BaseException as error:
                error.add_note(f"in the simulation with seed {self.seed}")
                raise
            finally:
                runner.run(self._shut_down())

    async def _shut_down(self) -> None:
        hosts = self._internet.hosts.values()
        self.watch_writes()  # A host that a hook crashed now could never close.
        self.heal()
        for host in hosts:
            host.revive()
        await asyncio.gather(*(node.close() for host in hosts for node in host.nodes))
