"""Keeps a port forwarded at the home router. Only a dial back proves that it works."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, NoReturn

from peergrad.p2p._base._address import Address, is_wildcard
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._transport._network import Network, TcpNetwork
from peergrad.utils import NetworkError, Runtime, TaskOwner, UsageError

if TYPE_CHECKING:
    from peergrad.p2p._nat._upnp import Gateway

logger = logging.getLogger("peergrad.p2p")

_DYNAMIC_PORTS = range(49152, 65536)


def require_mappable(
    listen: Sequence[Address], announce: Sequence[Address], network: Network
) -> None:
    if not isinstance(network, TcpNetwork):
        raise UsageError("port_mapping works only on the real network")
    if announce:
        raise UsageError("port_mapping finds the address to announce, so give only one of the two")
    if not _on_the_lan(listen):
        raise UsageError("port_mapping needs a listener on IPv4 beyond loopback, such as 0.0.0.0:0")
    if find_spec("async_upnp_client") is None:
        raise UsageError("port_mapping needs a library; run `pip install async-upnp-client`")


class PortMapper:
    """A failure is only a warning, since the node can still use relays. It tries again later."""

    def __init__(self, runtime: Runtime, limits: NatLimits) -> None:
        self._runtime = runtime
        self._limits = limits
        self._mapping: tuple[Gateway, int] | None = None
        self._leased: tuple[Address, ...] = ()
        self._leased_until = 0.0
        self._failure: str | None = None

    async def open(
        self,
        listening: Sequence[Address],
        on_change: Callable[[tuple[Address, ...]], None],
        tasks: TaskOwner,
    ) -> None:
        """Returns after the first attempt, so that the first dial back can succeed."""

        async def keep_renewing() -> NoReturn:
            while True:
                await asyncio.sleep(self._limits.mapping_renewal_seconds)
                on_change(await self._try_to_map(listening))

        on_change(await self._try_to_map(listening))
        tasks.spawn_vital(keep_renewing())

    async def close(self) -> None:
        if self._mapping is not None:
            gateway, port = self._mapping
            with contextlib.suppress(NetworkError):
                await gateway.delete(port)

    async def _try_to_map(self, listening: Sequence[Address]) -> tuple[Address, ...]:
        """A mapping whose renewal has failed is likely to work until its lease ends."""
        began, limits = self._runtime.clock(), self._limits
        try:
            self._leased = (await self._map(_on_the_lan(listening)),)
        except NetworkError as error:
            if self._leased and began + limits.mapping_renewal_seconds < self._leased_until:
                logger.debug("the port's mapping was not renewed: %s", error)
                return self._leased
            if str(error) != self._failure:
                logger.warning("no port is mapped, so this node may need a relay: %s", error)
            self._failure = str(error)
            return ()
        self._failure, self._leased_until = None, began + limits.mapping_lease_seconds
        return self._leased

    async def _map(self, listening: Sequence[Address]) -> Address:
        gateway = await (await self._runtime.offload(_import_gateway)).find(self._limits)
        # A wildcard also listens at an address that the machine has been given since the start.
        ours = (replace(a, host=gateway.our_host) if is_wildcard(a) else a for a in listening)
        target = next((each for each in ours if each.host == gateway.our_host), None)
        if target is None:
            raise NetworkError(f"the router sees us at {gateway.our_host}, where we do not listen")
        first = self._mapping[1] if self._mapping else target.port
        others = self._runtime.random.sample(_DYNAMIC_PORTS, self._limits.mapping_attempts - 1)
        port = await gateway.add([first, *others], target, self._limits.mapping_lease_seconds)
        self._mapping = gateway, port
        return Address(kind="ip4", host=await gateway.external_host(), port=port)


def _on_the_lan(addresses: Sequence[Address]) -> list[Address]:
    return [each for each in addresses if each.kind == "ip4" and not each.is_loopback]


def _import_gateway() -> "type[Gateway]":
    """The library is optional, and takes a while to load."""
    from peergrad.p2p._nat._upnp import Gateway

    return Gateway
