"""Holding places at relays, and moving to others when they fail."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from peergrad.p2p._base._address import Address, direct_only, is_public, relay_of
from peergrad.p2p._base._errors import AdmissionError, UnreachableError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._dialler import Dialler
from peergrad.p2p._connections._pool import ConnectionPool
from peergrad.p2p._nat import _circuits
from peergrad.p2p._protocols import _identify
from peergrad.utils import ExpiringStore, NetworkError, PeerError, Runtime, TaskOwner

logger = logging.getLogger("peergrad.p2p")

# With two, peers still have an address that works when one relay dies.
WANTED = 2
MAX_ADDRESSES_PER_RELAY = 3
# The ping keeps our NAT's mapping alive, and shows up a relay that has gone silent.
PING_SECONDS = 10.0
# That is every 5 minutes. The relay's own expiry is a date, and our clocks may differ.
PINGS_PER_RENEWAL = 30
FIRST_PAUSE_SECONDS = 0.5
LAST_PAUSE_SECONDS = 120.0
MAX_REMEMBERED_PEERS = 1024
MEMORY_SECONDS = 24 * 3600.0


class _Failure(NamedTuple):
    pause: float
    retry_at: float


class Reservations:
    """The relays that the user named are always held. Others are found among our peers."""

    def __init__(
        self,
        named: Sequence[Address],
        dialler: Dialler,
        pool: ConnectionPool,
        runtime: Runtime,
        tasks: TaskOwner,
        on_change: Callable[[], None],
    ) -> None:
        self._named = {
            each[0].peer_id: each for each in Address.group_by_peer(named) if each[0].peer_id
        }
        self._dialler = dialler
        self._pool = pool
        self._runtime = runtime
        self._tasks = tasks
        self._on_change = on_change
        self._is_needed = self._must_be_public = False
        self._holders: dict[PeerId, asyncio.Task[None]] = {}
        self._held: dict[PeerId, list[Address]] = {}
        self._former: ExpiringStore[PeerId, bool] = self._memory()
        self._failures: ExpiringStore[PeerId, _Failure] = self._memory()
        self._timer: asyncio.TimerHandle | None = None
        pool.protect(self._holders.__contains__)
        self.vouched_for = set(self._named)
        """The relays that may be used though we do not admit them."""

    @property
    def addresses(self) -> list[Address]:
        return [address for addresses in self._held.values() for address in addresses]

    @property
    def is_pending(self) -> bool:
        """Whether we hold none, and are asking for one."""
        return bool(self._holders) and not self._held

    def set_needed(self, is_needed: bool, *, must_be_public: bool) -> None:
        self._is_needed, self._must_be_public = is_needed, must_be_public
        if not is_needed:
            for relay, holder in self._holders.items():
                if relay not in self._named:
                    holder.cancel()
        self.fill()

    def fill(self) -> None:
        """Asks as many more relays as we lack, and plans to ask those that have failed again."""
        self.close()
        if self._tasks.closed:
            return
        now, retries = self._runtime.clock(), []
        for relay in dict.fromkeys([*self._named, *self._candidates()]):
            if relay in self._holders or (
                relay not in self._named and len(self._holders) >= WANTED
            ):
                continue
            if (failure := self._failures.get(relay)) and failure.retry_at > now:
                retries.append(failure.retry_at - now)
            else:
                self._holders[relay] = self._tasks.spawn(self._hold(relay))
                self._holders[relay].add_done_callback(partial(self._let_go, relay))
        if retries:
            self._timer = asyncio.get_running_loop().call_later(max(min(retries), 0.001), self.fill)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _candidates(self) -> list[PeerId]:
        if not self._is_needed or len(self._holders) >= WANTED:
            return []
        connected = [each.peer_id for each in self._pool.plain_connections if self._trusts(each)]
        self._runtime.random.shuffle(connected)  # Or all would crowd onto the seed.
        return [*connected, *(relay for relay, _ in self._former.items())]

    def _trusts(self, relay: Connection) -> bool:
        return not relay.is_relay_only or relay.peer_id in self.vouched_for

    async def _hold(self, relay: PeerId) -> None:
        try:
            while True:
                self._dialler.add_addresses(relay, self._named.get(relay, ()))
                connection = await self._dialler.connection_to(relay, as_relay=True)
                if not self._trusts(connection):
                    self._former.pop(relay)
                    connection.retire()
                    raise AdmissionError("this node admits it no longer")
                if self._must_be_public and relay not in self.vouched_for:
                    await _require_public(connection)
                stated = await _circuits.reserve(connection)
                self._held[relay] = _circuit_addresses(connection, stated)
                self._dialler.add_addresses(relay, list(map(relay_of, self._held[relay])))
                self._former.set(relay, True, ttl=MEMORY_SECONDS)
                self._failures.pop(relay)
                self._on_change()
                await _watch(connection)
        except (NetworkError, PeerError) as error:
            earlier = self._failures.get(relay)
            level = logging.WARNING if relay in self._named and not earlier else logging.DEBUG
            logger.log(level, "cannot use %s as a relay: %s", relay, error)
            pause = min(2 * earlier.pause, LAST_PAUSE_SECONDS) if earlier else FIRST_PAUSE_SECONDS
            failure = _Failure(pause, self._runtime.clock() + pause)
            self._failures.set(relay, failure, ttl=MEMORY_SECONDS)

    def _let_go(self, relay: PeerId, holder: asyncio.Task[None]) -> None:
        del self._holders[relay]
        self._held.pop(relay, None)
        connection = self._pool.direct(relay)
        if holder.cancelled() and connection and connection.is_peergrad and not self._tasks.closed:
            self._tasks.spawn(_circuits.release(connection))
        if holder.cancelled() or holder.exception() is None:  # A bug must not become a busy loop.
            self.fill()
        self._on_change()

    def _memory(self) -> ExpiringStore[PeerId, Any]:
        return ExpiringStore(max_size=MAX_REMEMBERED_PEERS, clock=self._runtime.clock)


async def _require_public(relay: Connection) -> None:
    addresses = direct_only((await _identify.ask(relay)).addresses)
    if remote := relay.socket.remote_address:
        addresses.append(remote)
    if not any(is_public(each) or each.kind.startswith("dns") for each in addresses):
        raise UnreachableError("only our LAN can dial it, and our LAN can dial us")


async def _watch(relay: Connection) -> None:
    """Returns when the reservation must be renewed: in time, or since the connection is over."""
    await asyncio.sleep(FIRST_PAUSE_SECONDS)
    for _ in range(PINGS_PER_RENEWAL):
        if await relay.wait_until_retired(PING_SECONDS):
            return
        relay.check_life()


def _circuit_addresses(relay: Connection, stated: list[Address]) -> list[Address]:
    """Where we dialled the relay comes first, since it may not know its own public address."""
    remote = relay.socket.remote_address
    is_local = remote is not None and remote.is_loopback
    useful = [each for each in stated if is_local or not each.is_loopback]
    useful.sort(key=lambda each: not is_public(each))
    addresses = [remote, *useful] if remote and relay.outbound else useful
    circuits = [replace(each, relay=relay.peer_id, peer_id=None) for each in addresses]
    return list(dict.fromkeys(circuits))[:MAX_ADDRESSES_PER_RELAY]
