"""Holds places at relays, and moves to others when they fail."""

import asyncio
import logging
import math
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
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._protocols import _identify
from peergrad.utils import ExpiringStore, NetworkError, PeerError, Runtime, TaskOwner, ThreadOwner

logger = logging.getLogger("peergrad.p2p")


class _RelayBackoff(NamedTuple):
    """Says how long a relay that has failed is left alone."""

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
        limits: NatLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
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
        self._limited: ExpiringStore[PeerId, bool] = self._memory()
        """These relays cut their circuits, and so do not spare us the search for others."""
        self._former: ExpiringStore[PeerId, bool] = self._memory()
        self._failures: ExpiringStore[PeerId, _RelayBackoff] = self._memory()
        self._timer: asyncio.TimerHandle | None = None
        pool.protect(self._holders.__contains__)
        self.vouched_for = set(self._named)
        """These relays may be used though we do not admit them."""

    @property
    def addresses(self) -> list[Address]:
        return [address for addresses in self._held.values() for address in addresses]

    @property
    def is_pending(self) -> bool:
        """Tells whether we hold none, and are asking for one."""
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
        assert self._owner.is_current()
        self.close()
        if self._tasks.closed:
            return
        now, retries = self._runtime.clock(), []
        for relay in dict.fromkeys([*self._named, *self._candidates()]):
            if relay in self._holders or not self._wants(relay):
                continue
            if (failure := self._failures.get(relay)) and failure.retry_at > now:
                retries.append(failure.retry_at - now)
            else:
                holder = self._holders[relay] = self._tasks.spawn(self._hold(relay))
                holder.add_done_callback(
                    partial(self._tasks.call_vital, partial(self._let_go, relay))
                )
        if retries:
            self._timer = asyncio.get_running_loop().call_later(
                max(min(retries), 0.001), self._tasks.call_vital, self.fill
            )

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    @property
    def _has_enough(self) -> bool:
        full = sum(relay not in self._limited for relay in self._holders)
        return full >= self._limits.wanted_relays

    def _wants(self, relay: PeerId) -> bool:
        """One that is known to have limits is asked again only for a place that is empty."""
        if relay in self._named:
            return True
        if relay not in self._limited:
            return not self._has_enough
        taken = sum(each not in self._named or each not in self._limited for each in self._holders)
        return taken < self._limits.wanted_relays

    def _drop_surplus(self) -> None:
        """Relays with limits that the user did not name keep only the places that others leave."""
        room = self._limits.wanted_relays - sum(each not in self._limited for each in self._held)
        spares = [each for each in self._held if each in self._limited and each not in self._named]
        for relay in spares[max(room, 0) :]:
            del self._held[relay]
            self._holders[relay].cancel()

    def _candidates(self) -> list[PeerId]:
        if not self._is_needed or self._has_enough:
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
                    connection.session.retire()
                    raise AdmissionError("this node admits it no longer")
                if self._must_be_public and relay not in self.vouched_for:
                    await self._require_public(connection)
                grant = await _circuits.reserve(connection, self._limits)
                if grant.is_limited:
                    self._limited.set(relay, True, ttl=self._limits.remembered_relay_seconds)
                else:
                    self._limited.pop(relay)
                addresses = _circuit_addresses(connection, grant.addresses)
                self._held[relay] = addresses[: self._limits.max_addresses_per_relay]
                self._dialler.add_addresses(relay, list(map(relay_of, self._held[relay])))
                self._former.set(relay, True, ttl=self._limits.remembered_relay_seconds)
                self._failures.pop(relay)
                self._drop_surplus()
                self._on_change()
                await self._watch(connection, grant.expires_at)
        except (NetworkError, PeerError) as error:
            earlier = self._failures.get(relay)
            level = logging.WARNING if relay in self._named and not earlier else logging.DEBUG
            logger.log(level, "cannot use %s as a relay: %s", relay, error)
            pause = (
                min(2 * earlier.pause, self._limits.last_relay_pause_seconds)
                if earlier
                else self._limits.first_relay_pause_seconds
            )
            failure = _RelayBackoff(pause, self._runtime.clock() + pause)
            self._failures.set(relay, failure, ttl=self._limits.remembered_relay_seconds)

    async def _require_public(self, relay: Connection) -> None:
        info = await _identify.ask(relay, self._limits.identify_seconds)
        addresses = direct_only(info.addresses)
        if remote := relay.socket.remote_address:
            addresses.append(remote)
        if not any(is_public(each) or each.kind.startswith("dns") for each in addresses):
            raise UnreachableError("only our LAN can dial it, and our LAN can dial us")

    async def _watch(self, relay: Connection, expires_at: int) -> None:
        """Returns when the reservation must be renewed, since it is time or the session is over."""
        seconds, lifetime = self._limits.renewal_seconds, expires_at - self._runtime.wall_clock()
        if lifetime > 0:  # Otherwise the relay's clock tells us nothing.
            seconds = min(seconds, lifetime / 2)
        await asyncio.sleep(self._limits.first_relay_pause_seconds)
        for _ in range(pings := math.ceil(seconds / self._limits.relay_ping_seconds)):
            if await relay.session.wait_until_retired(seconds / pings):
                return
            relay.session.check_life()

    def _let_go(self, relay: PeerId, holder: asyncio.Task[None]) -> None:
        del self._holders[relay]
        self._held.pop(relay, None)
        connection = self._pool.direct(relay)
        if holder.cancelled() and connection and connection.is_peergrad and not self._tasks.closed:
            self._tasks.spawn(_circuits.release(connection, self._limits))
        if holder.cancelled() or holder.exception() is None:  # A bug must not become a busy loop.
            self.fill()
        self._on_change()

    def _memory(self) -> ExpiringStore[PeerId, Any]:
        return ExpiringStore(max_size=self._limits.max_remembered_relays, clock=self._runtime.clock)


def _circuit_addresses(relay: Connection, stated: list[Address]) -> list[Address]:
    """Where we dialled the relay comes first, since it may not know its own public address."""
    remote = relay.socket.remote_address
    is_local = remote is not None and remote.is_loopback
    useful = [each for each in stated if is_local or not each.is_loopback]
    useful.sort(key=lambda each: not is_public(each))
    addresses = [remote, *useful] if remote and relay.outbound else useful
    circuits = [replace(each, relay=relay.peer_id, peer_id=None) for each in addresses]
    return list(dict.fromkeys(circuits))
