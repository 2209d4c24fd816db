"""Finds out whether, and where, peers can dial this node, and again whenever that may change."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from peergrad.p2p._base._address import Address, direct_only, is_dialable, is_public
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._pool import ConnectionPool
from peergrad.p2p._nat import _autonat, _circuits
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._protocols import _identify
from peergrad.p2p._protocols._identify import PeerInfo
from peergrad.utils import NetworkError, PeerError, Runtime, wait_at_most

logger = logging.getLogger("peergrad.p2p")


@dataclass(frozen=True, kw_only=True)
class ListenAddresses:
    """Says where the node listens."""

    listening: tuple[Address, ...] = ()
    """Each wildcard is turned into the machine's addresses here."""
    chosen: tuple[Address, ...] = ()
    """These are those of `listening` whose hosts the user named."""
    announced: tuple[Address, ...] = ()
    mapped: tuple[Address, ...] = ()
    """The router says that it forwards these to us."""


@dataclass(frozen=True, kw_only=True)
class DialBackResult:
    """Holds what one AutoNAT server found when it tried to dial this node."""

    seen_at: str
    """The server sees our connection come from this host."""
    reached: Address | None
    is_from_afar: bool
    """It is True if the server is on another machine."""
    is_from_public: bool
    """It is True if the server has a public address."""
    is_seen_in_public: bool
    """It is True if `seen_at` is public, so that the internet lies between us."""

    @property
    def holds_for_all(self) -> bool:
        """A server on our LAN may reach us where its peers on the internet cannot."""
        if self.reached is None:
            return False
        is_name = self.reached.kind.startswith("dns")
        is_open = self.is_seen_in_public if is_name else is_public(self.reached)
        return is_open or not self.is_from_public


class ReachabilityProbe:
    """Keeps asking a few connected peers, as AutoNAT servers, to dial this node."""

    def __init__(
        self,
        our_id: PeerId,
        pool: ConnectionPool,
        runtime: Runtime,
        on_change: Callable[[], None],
        limits: NatLimits,
    ) -> None:
        self._limits = limits
        self._our_id = our_id
        self._pool = pool
        self._random = runtime.random
        self._on_change = on_change
        self._is_due = asyncio.Event()
        self.listen_addresses = ListenAddresses()
        self.results: list[DialBackResult] = []
        """These come from the latest probe that got any."""
        self.has_asked = False
        self._best_rank = math.inf

    def note_connection(self, connection: Connection) -> None:
        if not self.results:
            self._is_due.set()

    def note_mapping(self, mapped: tuple[Address, ...]) -> None:
        if mapped != self.listen_addresses.mapped:
            if self.listen_addresses.mapped:  # A success may have rested on the earlier one.
                self.results = [replace(each, reached=None) for each in self.results]
            self.listen_addresses = replace(self.listen_addresses, mapped=mapped)
            self._is_due.set()
            self._on_change()

    def note_loss(self, connection: Connection) -> None:
        """A change of our address shows as connections that end with no goodbye."""
        if connection.session.was_cut:
            self._is_due.set()

    async def run(self) -> None:
        retry, pause = (
            self._limits.first_probe_retry_seconds,
            self._limits.first_probe_pause_seconds,
        )
        while True:
            while not (servers := self._servers()):
                await self._pool.wait_for_connection()
            self._is_due.clear()
            if await self._ask(servers):
                await self._rest(self._limits.min_probe_pause_seconds, pause)
                retry, pause = (
                    self._limits.first_probe_retry_seconds,
                    min(8 * pause, self._limits.last_probe_pause_seconds),
                )
            else:
                await self._rest(self._limits.first_probe_retry_seconds, retry)
                retry = min(2 * retry, self._limits.last_probe_pause_seconds)

    async def can_be_dialled_by(self, connection: Connection) -> bool:
        info = await _identify.ask(connection, self._limits.identify_seconds)
        return await self._have_dialled_back(connection, info.observed_address) is not None

    async def _ask(self, servers: Sequence[Connection]) -> bool:
        results = [each for each in await asyncio.gather(*map(self._consult, servers)) if each]
        if results:
            self._best_rank = _rank(servers[0])
        self.results, self.has_asked = results or self.results, True
        self._on_change()
        return bool(results)

    async def _rest(self, shortest: float, longest: float) -> None:
        await asyncio.sleep(shortest)
        await wait_at_most((longest - shortest) * self._random.uniform(0.5, 1), self._is_due.wait())

    def _servers(self) -> list[Connection]:
        """Returns the oldest of the best rank, such as seeds. A worse one overrules no result."""
        plain = self._pool.plain_connections
        rank = min([self._best_rank, *map(_rank, plain)])
        return [each for each in plain if _rank(each) == rank][: self._limits.max_probe_servers]

    async def _consult(self, server: Connection) -> DialBackResult | None:
        try:
            info = await _identify.ask(server, self._limits.identify_seconds)
            seen = info.observed_address
            if seen is None or seen.relay or not is_dialable(seen) or _is_hidden(info):
                return None
            remote = server.socket.remote_address
            return DialBackResult(
                seen_at=seen.host,
                reached=await self._reach(server, seen),
                is_from_afar=not seen.is_loopback and (remote is None or remote.host != seen.host),
                is_from_public=any(map(is_public, info.addresses)),
                is_seen_in_public=is_public(seen),
            )
        except (NetworkError, PeerError) as error:
            logger.debug("no word on whether this node can be dialled: %s", error)
            return None

    async def _reach(self, server: Connection, seen: Address) -> Address | None:
        if not server.outbound and not self.listen_addresses.announced:
            return seen.with_peer(self._our_id)  # It has just dialled us there.
        # A success stands while we are seen at the same host, so a bad moment cannot undo it.
        for result in self.results:
            if result.reached and result.seen_at == seen.host:
                return result.reached
        return await self._have_dialled_back(server, seen)

    async def _have_dialled_back(self, server: Connection, seen: Address | None) -> Address | None:
        if candidates := self._candidates(seen):
            return await _autonat.ask(server, self._our_id, candidates, self._limits)
        return None

    def _candidates(self, seen: Address | None) -> Sequence[Address]:
        ours = self.listen_addresses
        if ours.announced or seen is None:
            return ours.announced or ours.listening
        # A cloud machine's public address is on none of its interfaces, and keeps the port.
        ports = *ours.mapped, *ours.listening
        mapped = [replace(each, host=seen.host) for each in ports if each.kind == seen.kind]
        chosen = [each for each in ours.chosen if seen.is_loopback or not each.is_loopback]
        return list(dict.fromkeys([*mapped, *chosen, *filter(is_public, ours.listening)]))


def _rank(server: Connection) -> int:
    """The lowest is best. A mere relay may say anything, and whoever dials us may be near."""
    return int(server.is_relay_only) if server.outbound else 2


def _is_hidden(server: PeerInfo) -> bool:
    """One that is behind NAT may be behind ours, and reach us where nobody else can."""
    uses_relays = len(direct_only(server.addresses)) < len(server.addresses)
    return uses_relays and _circuits.HOP not in server.protocols
