"""The seam between a node and the network, and its real side: TCP."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Protocol

import ifaddr

from peergrad.p2p._address import Address, is_wildcard, socket_address

_BACKLOG = 1024


@dataclass(frozen=True)
class Listener:
    """An open port: the addresses at which it can be dialled, and how to close it."""

    addresses: tuple[Address, ...]
    close: Callable[[], None]


class Network(Protocol):
    """Connects asyncio protocols as TCP would. Both methods fail with `OSError`."""

    async def dial(self, address: Address, protocol: asyncio.BufferedProtocol) -> None: ...

    async def listen(
        self, address: Address, make_protocol: Callable[[], asyncio.BufferedProtocol]
    ) -> Listener: ...


class TcpNetwork:
    async def dial(self, address: Address, protocol: asyncio.BufferedProtocol) -> None:
        await asyncio.get_running_loop().create_connection(
            lambda: protocol, address.host, address.port, family=_family(address)
        )

    async def listen(
        self, address: Address, make_protocol: Callable[[], asyncio.BufferedProtocol]
    ) -> Listener:
        server = await asyncio.get_running_loop().create_server(
            make_protocol, address.host, address.port, family=_family(address), backlog=_BACKLOG
        )
        bound = [socket_address(*sock.getsockname()[:2]) for sock in server.sockets]
        return Listener(tuple(each for one in bound for each in _expand(one)), server.close)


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
