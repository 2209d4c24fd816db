"""Defines the seam between a node and the network, and its real side, which is TCP."""

import asyncio
import contextlib
import logging
import os
import socket
from abc import ABC, abstractmethod
from asyncio.proactor_events import BaseProactorEventLoop
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Any, NoReturn, Protocol, TypeVar

import ifaddr

from peergrad.p2p._base._address import Address, is_wildcard, socket_address
from peergrad.p2p._transport._descriptors import private_descriptors
from peergrad.utils import describe_os_error

T = TypeVar("T")

logger = logging.getLogger("peergrad.p2p")

_BACKLOG = 1024
_ACCEPT_PAUSE_SECONDS = 0.05
# The kernel's probes keep a NAT's mapping of an idle connection alive, and end a dead one.
KEEPALIVE_IDLE_SECONDS, KEEPALIVE_PAUSE_SECONDS, KEEPALIVE_PROBES = 20, 5, 4


@dataclass(frozen=True, kw_only=True)
class Listener:
    """Describes an open port: the addresses at which it can be dialled, and how to close it."""

    addresses: tuple[Address, ...]
    close: Callable[[], None]


class Network(Protocol):
    """Connects asyncio protocols as TCP would. Both methods fail with `OSError`.

    Each protocol must be given a whole `asyncio.Transport`, with flow control in both directions,
    `write_eof` and `abort`. Its extra info `peername` and `sockname` must each be a host and a
    port, or None. The system resolves host names before a network sees an address.
    """

    async def dial(
        self, address: Address, protocol: asyncio.BufferedProtocol, *, source: Address | None = None
    ) -> None:
        """With `source`, the connection shares that local end with an earlier one."""

    async def listen(
        self, address: Address, make_protocol: Callable[[], asyncio.BufferedProtocol]
    ) -> Listener:
        """Connects a new protocol to each caller. With port 0, it picks a free one."""


class SimulatedNetwork(ABC):
    """Marks a network that opens no socket, so that no stranger can be on it."""

    @property
    @abstractmethod
    def needs_admission(self) -> bool:
        """Tells whether its nodes must nevertheless behave as on a real network."""

    @abstractmethod
    def resolve_name(self, name: str) -> list[str]:
        """Returns the IP addresses of a host name, or raises `OSError`."""


class TcpNetwork:
    """Dials and listens through the running event loop.

    It makes each socket itself, since a fork must find them all, even one that is still dialling.
    It keeps off uvloop's resolver: once libuv has started threads for that, a forked child crashes
    as it exits.
    """

    async def dial(
        self, address: Address, protocol: asyncio.BufferedProtocol, *, source: Address | None = None
    ) -> None:
        *others, last = await _look_up(address)
        for family, target in others:
            with contextlib.suppress(OSError):
                return await _connect(family, target, protocol, source)
        return await _connect(*last, protocol, source)

    async def listen(
        self, address: Address, make_protocol: Callable[[], asyncio.BufferedProtocol]
    ) -> Listener:
        loop, bound = asyncio.get_running_loop(), []
        with contextlib.ExitStack() as opened:
            for family, local in await _look_up(address):
                raw = private_descriptors.new_socket(family, is_listener=True)
                opened.enter_context(raw)
                _bind_listener(raw, local)
                bound.append(socket_address(*raw.getsockname()[:2]))
                if isinstance(loop, BaseProactorEventLoop):
                    raw.listen(_BACKLOG)
                    opened.callback(loop.create_task(_keep_accepting(raw, make_protocol)).cancel)
                else:
                    server = await loop.create_server(make_protocol, sock=raw, backlog=_BACKLOG)
                    opened.callback(server.close)
            addresses = tuple(each for one in bound for each in _expand(one))
            return Listener(addresses=addresses, close=opened.pop_all().close)


def needs_admission(network: Network) -> bool:
    """Tells whether a node there needs a secret or a rule to go beyond loopback."""
    return not isinstance(network, SimulatedNetwork) or network.needs_admission


def resolve(network: Network, address: Address) -> list[Address]:
    """Puts each IP address of a host name in its place. It blocks, and may raise `OSError`."""
    if not address.kind.startswith("dns"):
        return [address]
    if isinstance(network, SimulatedNetwork):
        ips = network.resolve_name(address.host)
    else:
        answers = socket.getaddrinfo(address.host, None, _family(address), socket.SOCK_STREAM)
        ips = [str(answer[4][0]) for answer in answers]
    found = [socket_address(ip, address.port) for ip in dict.fromkeys(ips)]
    return [replace(address, kind=each.kind, host=each.host) for each in found]


def explain(error: Exception) -> str:
    """Words the failure of a dial or of a listener for users."""
    if isinstance(error, ConnectionRefusedError):
        return "connection refused; nothing is listening there"
    if isinstance(error, socket.gaierror):
        return "the host name was not found"
    if isinstance(error, OSError) and error.errno:
        return describe_os_error(error).lower()
    return str(error)


def tune(raw: socket.socket) -> None:
    """Sets what this platform has of the options that every connection should get."""
    _set(raw, socket.SOL_SOCKET, SO_KEEPALIVE=1)
    _set(
        raw,
        socket.IPPROTO_TCP,
        TCP_KEEPIDLE=KEEPALIVE_IDLE_SECONDS,
        TCP_KEEPALIVE=KEEPALIVE_IDLE_SECONDS,  # This is its name on macOS.
        TCP_KEEPINTVL=KEEPALIVE_PAUSE_SECONDS,
        TCP_KEEPCNT=KEEPALIVE_PROBES,
    )


def ask_for_bbr(raw: socket.socket) -> None:
    """Unlike CUBIC, BBR does not slow down for a random loss. The system may lack or forbid it."""
    with contextlib.suppress(AttributeError, OSError):
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")


async def dial_until_accepted(
    dial: Callable[[], Awaitable[T]], *, attempts: int, pause_seconds: float
) -> T:
    """A host with no firewall refuses a hole punch that comes before its own."""
    for _ in range(attempts - 1):
        with contextlib.suppress(ConnectionRefusedError):
            return await dial()
        await asyncio.sleep(pause_seconds)
    return await dial()


def limit_unsent(raw: socket.socket, size: int) -> None:
    _set(raw, socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT=size)


async def _look_up(address: Address) -> list[tuple[int, tuple[Any, ...]]]:
    """Returns each family and socket address that `address` stands for."""
    if not address.kind.startswith("dns"):
        return [(_family(address), (address.host, address.port))]
    answers = await asyncio.to_thread(
        socket.getaddrinfo, address.host, address.port, _family(address), socket.SOCK_STREAM
    )
    return list(dict.fromkeys((family, found) for family, *_, found in answers))


async def _connect(
    family: int, target: tuple[Any, ...], protocol: asyncio.BufferedProtocol, source: Address | None
) -> None:
    loop, raw = asyncio.get_running_loop(), private_descriptors.new_socket(family)
    try:
        if source is not None:
            _share_port(raw)
            raw.bind((source.host, source.port))
        await _sock_connect(loop, raw, target)
        _share_port(raw)
    except BaseException:
        raw.close()
        raise
    await loop.create_connection(lambda: protocol, sock=raw)


async def _sock_connect(
    loop: asyncio.AbstractEventLoop, raw: socket.socket, target: tuple[Any, ...]
) -> None:
    """uvloop's own `sock_connect` gives even an IP address to its resolver."""
    if isinstance(loop, asyncio.BaseEventLoop):
        await loop.sock_connect(raw, target)
        return
    with contextlib.suppress(BlockingIOError):
        raw.connect(target)
    is_settled = asyncio.Event()
    loop.add_writer(raw, is_settled.set)
    try:
        await is_settled.wait()
    finally:
        loop.remove_writer(raw)
    if number := raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(number, os.strerror(number))


async def _keep_accepting(
    listener: socket.socket, make_protocol: Callable[[], asyncio.BufferedProtocol]
) -> NoReturn:
    """The server of Windows's loop closes for good when a caller dies while it connects."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            accepted, _ = await loop.sock_accept(listener)
            await loop.connect_accepted_socket(make_protocol, accepted)
        except OSError as error:
            logger.debug("a connection could not be accepted: %s", error)
            await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)


def _bind_listener(raw: socket.socket, local: tuple[Any, ...]) -> None:
    if os.name == "posix":  # On Windows, it would let a second node take the port.
        _set(raw, socket.SOL_SOCKET, SO_REUSEADDR=1)
    if raw.family == socket.AF_INET6:
        _set(raw, socket.IPPROTO_IPV6, IPV6_V6ONLY=1)
    raw.bind(local)


def _share_port(raw: socket.socket) -> None:
    """A listener must never do this, or a second node could take its port unnoticed."""
    _set(raw, socket.SOL_SOCKET, SO_REUSEADDR=1, SO_REUSEPORT=1)


def _set(raw: socket.socket, level: int, **options: int) -> None:
    for name, value in options.items():
        with contextlib.suppress(AttributeError, OSError):
            raw.setsockopt(level, getattr(socket, name), value)


def _family(address: Address) -> int:
    return {"4": socket.AF_INET, "6": socket.AF_INET6}.get(address.kind[-1], socket.AF_UNSPEC)


def _expand(address: Address) -> list[Address]:
    """Turns a wildcard into this machine's addresses, the most widely useful first."""
    if not is_wildcard(address):
        return [address]
    interfaces = (each.ip for adapter in ifaddr.get_adapters() for each in adapter.ips)
    ips = [ip_address(ip if isinstance(ip, str) else ip[0]) for ip in interfaces]
    ips = [ip for ip in ips if f"ip{ip.version}" == address.kind and not ip.is_link_local]
    ips.sort(key=lambda ip: (ip.is_loopback, ip.is_private))
    return [socket_address(str(ip), address.port) for ip in ips]
