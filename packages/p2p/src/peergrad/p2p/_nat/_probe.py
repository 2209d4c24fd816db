"""Finding out whether, and where, peers can dial this node, again whenever that may change."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from peergrad.p2p._base._address import Address, direct_only, is_dialable, is_public
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._pool import ConnectionPool
from peergrad.p2p._nat import _autonat, _circuits
from peergrad.p2p._protocols import _identify
from peergrad.p2p._protocols._identify import PeerInfo
from peergrad.utils import NetworkError, PeerError, Runtime

logger = logging.getLogger("peergrad.p2p")

MAX_SERVERS = 3
# Probes that get no result are repeated soon: a seed that many join at once is busy.
FIRST_RETRY_SECONDS = 0.25
# Those that get one are repeated ever more rarely, and after a lost connection.
FIRST_PAUSE_SECONDS = 15.0
LAST_PAUSE_SECONDS = 600.0
MIN_PAUSE_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class ListenAddresses:
    """Where the node listens."""

    listening: tuple[Address, ...] = ()
    """With each wildcard turned into the machine's addresses."""
    chosen: tuple[Address, ...] = ()
    """Those of `listening` whose hosts the user named."""
    announced: tuple[Address, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DialBackResult:
    seen_at: str
    """Our host, as the server sees it."""
    reached: Address | None
    is_from_afar: bool
    """Whether the server is on another machine."""
    is_from_public: bool
    """Whether the server has a public address."""
    is_seen_in_public: bool
    """Whether `seen_at` is public, so that the internet lies between us."""

    @property
    def holds_for_all(self) -> bool:
        """A server on our LAN may reach us where its peers on the internet cannot."""
        if self.reached is None:
            return False
        is_name = self.reached.kind.startswith("dns")
        is_open = self.is_seen_in_public if is_name else is_public(self.reached)
        return is_open or not self.is_from_public


class ReachabilityProbe:
    def __init__(
        self, our_id: PeerId, pool: ConnectionPool, runtime: Runtime, on_change: Callable[[], None]
    ) -> None:
        self._our_id = our_id
        self._pool = pool
        self._random = runtime.random
        self._on_change = on_change
        self._is_due = asyncio.Event()
        self.ports = ListenAddresses()
        self.results: list[DialBackResult] = []
        """Those of the latest probe that got any."""
        self.has_asked = False
        self._best_rank = math.inf

    def note_connection(self, connection: Connection) -> None:
        if not self.results:
            self._is_due.set()

    def note_loss(self, connection: Connection) -> None:
        """A change of our address shows as connections that end with no goodbye."""
        if connection.was_cut:
            self._is_due.set()

    async def run(self) -> None:
        retry, pause = FIRST_RETRY_SECONDS, FIRST_PAUSE_SECONDS
        while True:
            while not (servers := self._servers()):
                await self._pool.wait_for_connection()
            self._is_due.clear()
            if await self._ask(servers):
                await self._rest(MIN_PAUSE_SECONDS, pause)
                retry, pause = FIRST_RETRY_SECONDS, min(8 * pause, LAST_PAUSE_SECONDS)
            else:
                await self._rest(FIRST_RETRY_SECONDS, retry)
                retry = min(2 * retry, LAST_PAUSE_SECONDS)

    async def can_be_dialled_by(self, connection: Connection) -> bool:
        candidates = self._candidates((await _identify.ask(connection)).observed_address)
        return bool(candidates and await _autonat.ask(connection, self._our_id, candidates))

    async def _ask(self, servers: Sequence[Connection]) -> bool:
        results = [each for each in await asyncio.gather(*map(self._consult, servers)) if each]
        if results:
            self._best_rank = _rank(servers[0])
        self.results, self.has_asked = results or self.results, True
        self._on_change()
        return bool(results)

    async def _rest(self, shortest: float, longest: float) -> None:
        await asyncio.sleep(shortest)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout((longest - shortest) * self._random.uniform(0.5, 1)):
                await self._is_due.wait()

    def _servers(self) -> list[Connection]:
        """The oldest of the best rank, such as the seeds. A worse one never overrules a result."""
        plain = self._pool.plain_connections
        rank = min([self._best_rank, *map(_rank, plain)])
        return [each for each in plain if _rank(each) == rank][:MAX_SERVERS]

    async def _consult(self, server: Connection) -> DialBackResult | None:
        try:
            info = await _identify.ask(server)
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
        if not server.outbound and not self.ports.announced:
            return seen.with_peer(self._our_id)  # It has just dialled us there.
        # A success stands while we are seen at the same host, so a bad moment cannot undo it.
        for result in self.results:
            if result.reached and result.seen_at == seen.host:
                return result.reached
        candidates = self._candidates(seen)
        return await _autonat.ask(server, self._our_id, candidates) if candidates else None

    def _candidates(self, seen: Address | None) -> Sequence[Address]:
        ports = self.ports
        if ports.announced or seen is None:
            return ports.announced or ports.listening
        # A cloud machine's public address is on none of its interfaces, and keeps the port.
        mapped = [
            replace(each, host=seen.host) for each in ports.listening if each.kind == seen.kind
        ]
        chosen = [each for each in ports.chosen if seen.is_loopback or not each.is_loopback]
        return list(dict.fromkeys([*mapped, *chosen, *filter(is_public, ports.listening)]))


def _rank(server: Connection) -> int:
    """The lowest is best. A guest may say anything, and whoever dials us may be next door."""
    return int(server.is_relay_only) if server.outbound else 2


def _is_hidden(server: PeerInfo) -> bool:
    """One that is behind NAT may be behind ours, and reach us where nobody else can."""
    uses_relays = len(direct_only(server.addresses)) < len(server.addresses)
    return uses_relays and _circuits.HOP not in server.protocols
