"""Derives a node's reachability and addresses from what the probe finds and the relays give."""

import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from enum import StrEnum

from peergrad.p2p._base._address import Address, is_public
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._dialler import Dialler
from peergrad.p2p._connections._pool import ConnectionPool
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._probe import ListenAddresses, ReachabilityProbe
from peergrad.p2p._nat._relay import Relay
from peergrad.p2p._nat._reservations import Reservations
from peergrad.utils import ChangeNotifier, Runtime, TaskOwner, ThreadOwner, wait_at_most

logger = logging.getLogger("peergrad.p2p")


class Reachability(StrEnum):
    """Says whether other peers can open a connection to a node."""

    UNKNOWN = "unknown"
    """No peer has yet said whether it can dial the node."""
    DIRECT = "direct"
    """A peer has dialled the node, so it holds records, relays, leads and reduces."""
    RELAYED = "relayed"
    """Peers get in through a relay, from which a hole punch may lead to a direct connection."""
    UNREACHABLE = "unreachable"
    """The node can only dial out."""


class ReachabilityTracker:
    """Decides whether relays are needed. Any thread may read `reachability` and `addresses`."""

    def __init__(
        self,
        our_id: PeerId,
        named_relays: Sequence[Address],
        relay: Relay | None,
        dialler: Dialler,
        pool: ConnectionPool,
        runtime: Runtime,
        tasks: TaskOwner,
        limits: NatLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._our_id = our_id
        self._relay = relay
        self._tasks = tasks
        self._is_first = self._is_in_doubt = self._has_warned = False
        self._changed = ChangeNotifier()
        self.probe = ReachabilityProbe(our_id, pool, runtime, self._update, limits)
        self.reservations = Reservations(
            named_relays, dialler, pool, runtime, tasks, self._update, limits
        )
        self.reachability = Reachability.UNKNOWN
        self.addresses: tuple[Address, ...] = ()

    def listen(self, ours: ListenAddresses) -> None:
        self.probe.listen_addresses = ours
        self.addresses = self._as_ours(ours.announced or ours.listening)

    async def open(self, seeds: Sequence[Address]) -> None:
        """Returns once `addresses` are of use. The first node of a swarm is taken at its word."""
        self._is_first = not seeds and self._listens
        self.reservations.vouched_for |= {seed.relay for seed in seeds if seed.relay}
        self._update()
        if self._listens:
            self._tasks.spawn_vital(self.probe.run())
            await self._wait_while(
                lambda: self.reachability == Reachability.UNKNOWN, self._limits.doubt_seconds
            )
            self._is_in_doubt = True
            self._update()
        await self._wait_while(
            lambda: self.reservations.is_pending, self._limits.first_reservation_seconds
        )

    async def watch(self) -> AsyncGenerator[tuple[Address, ...], None]:
        seen = None
        while not self._tasks.closed:
            if seen == (self.reachability, self.addresses):
                await self._changed.wait()
            else:
                seen = self.reachability, self.addresses
                yield self.addresses

    def close(self) -> None:
        self.reservations.close()
        self._changed.notify()

    @property
    def _listens(self) -> bool:
        return bool(self.probe.listen_addresses.listening)

    def _update(self) -> None:
        assert self._owner.is_current()
        if self._tasks.closed:
            return
        results = self.probe.results
        is_direct = self._is_first or any(each.reached for each in results)
        is_in_doubt = self._is_in_doubt and not is_direct
        self.reservations.set_needed(
            is_in_doubt or not all(v.holds_for_all for v in results),
            must_be_public=any(v.reached and not v.holds_for_all for v in results),
        )
        circuits = self.reservations.addresses
        direct = self._direct_addresses(is_direct, has_relays=bool(circuits))
        if self._relay is not None:
            self._relay.addresses = list(direct) if is_direct else []
        reachability = Reachability.DIRECT if is_direct else self._without_direct(bool(circuits))
        if reachability != self.reachability:
            self._report(reachability)
        self.reachability, self.addresses = reachability, self._as_ours([*direct, *circuits])
        self._changed.notify()

    def _without_direct(self, has_relays: bool) -> Reachability:
        if self._listens and not self.probe.has_asked:
            return Reachability.UNKNOWN
        if has_relays:
            return Reachability.RELAYED
        if self.reachability == Reachability.UNKNOWN and self.reservations.is_pending:
            return Reachability.UNKNOWN
        is_known = self.probe.results or not self._listens
        return Reachability.UNREACHABLE if is_known else Reachability.UNKNOWN

    def _direct_addresses(self, is_direct: bool, *, has_relays: bool) -> Sequence[Address]:
        ours, results = self.probe.listen_addresses, self.probe.results
        if ours.announced:
            return ours.announced
        if not is_direct:
            return () if has_relays else ours.listening
        reached = [each.reached for each in results if each.reached and each.is_from_afar]
        if self._is_first or not reached:  # Peers may come from any of our networks.
            return [
                *(each for each in reached if each not in self._as_ours(ours.listening)),
                *ours.mapped,
                *ours.listening,
            ]
        return [*reached, *filter(is_public, ours.listening)]

    def _report(self, reachability: Reachability) -> None:
        announced = self.probe.listen_addresses.announced
        is_refuted = bool(self.probe.results) and reachability != Reachability.DIRECT
        if announced and is_refuted and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "peers cannot dial %s, which this node announces; check the forwarded port",
                ", ".join(map(str, announced)),
            )
        logger.info("this node's reachability is now: %s", reachability)

    def _as_ours(self, addresses: Sequence[Address]) -> tuple[Address, ...]:
        return tuple(dict.fromkeys(each.with_peer(self._our_id) for each in addresses))

    async def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        await wait_at_most(seconds, self._changed.wait_until(lambda: not condition()))
