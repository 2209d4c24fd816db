"""Runs the matchmaker on the membership's links and the node's clock."""

from collections.abc import Callable

from peergrad.averaging._group._group import Group
from peergrad.averaging._matchmaking._matchmaker import Matchmaker, Search, parse_availability
from peergrad.averaging._matchmaking._swarm_view import SwarmView
from peergrad.averaging._matchmaking._wire_pb2 import Answer, Availability, Idle
from peergrad.averaging._membership._membership import Membership
from peergrad.averaging._membership._table import Attribute
from peergrad.p2p import PeerId

_CHANNEL = "answer"


class Rendezvous:
    """Finds a group for one search at a time."""

    def __init__(
        self,
        membership: Membership,
        *,
        group_size: int | None,
        min_peers: int,
        on_group: Callable[[Group, bool], None],
    ) -> None:
        """`on_group(group, accepted)` hears of every group that names us."""
        self._membership = membership
        self._us, runtime = membership.node.peer_id, membership.node.runtime
        self._clock = runtime.clock
        self._is_capped = group_size is not None
        self._has_searched = False
        self._availability = availability = Attribute("availability", self._parse)
        self._view = SwarmView(
            self._us, membership.table, availability, group_size=group_size, min_peers=min_peers
        )
        self._matchmaker = Matchmaker(
            self._us,
            self._view,
            group_size,
            runtime.random,
            announce=lambda ours: membership.publish(availability, ours.SerializeToString()),
            send=lambda peer, answer: membership.send(peer, _CHANNEL, answer.SerializeToString()),
            on_group=on_group,
        )
        membership.add_attribute(availability, Availability(idle=Idle()).SerializeToString())
        membership.add_channel(_CHANNEL, self._receive)

    @property
    def peers(self) -> tuple[PeerId, ...]:
        """These averagers are linked to us. Any thread may ask."""
        return tuple(self._availability.copy())

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        """These averagers are in a group. Any thread may ask."""
        statuses = self._availability.copy()
        return tuple(peer for peer, each in statuses.items() if each.HasField("busy"))

    async def find_group(self, search: Search) -> Group:
        membership, matchmaker = self._membership, self._matchmaker
        if self._is_capped and not self._has_searched:
            await membership.refresh()  # The grid is only as good as the list of the swarm.
        self._has_searched = True
        if search.wait_for is not None:
            search.wait_for.on_revision = membership.changes.notify
        matchmaker.seek(search, self._clock())
        while True:
            matchmaker.poll(self._clock())
            if isinstance(matchmaker.outcome, Group):
                return matchmaker.outcome
            if matchmaker.outcome is not None:
                raise matchmaker.outcome
            if self._is_capped:
                wanted = matchmaker.line.peers if matchmaker.line else membership.table.listed
                membership.keep_linked(sorted(wanted - {self._us}))
            await membership.wait_for_change(matchmaker.wake_at)

    def note_commit(self) -> None:
        if self._is_capped:
            self._view.turn += 1

    def note_abort(self, group: Group, reason: str, culprit: PeerId | None) -> None:
        self._matchmaker.note_abort(group, reason, culprit, self._clock())

    def rest(self) -> None:
        self._matchmaker.rest()

    def describe_wait(self) -> str:
        return self._matchmaker.describe_wait()

    def _parse(self, data: bytes, _: Availability | None) -> Availability:
        status = parse_availability(data)
        if self._is_capped and status.HasField("offer"):
            grid = self._view.grid
            if status.offer.swarm_size != (grid.size if grid else 0):
                self._membership.refresh_soon()
        return status

    def _receive(self, sender: PeerId, message: bytes) -> None:
        self._matchmaker.receive(sender, Answer.FromString(message))
