"""The rendezvous runs the matchmaker on the membership's links and the node's clock."""

from collections.abc import Callable

from peergrad.averaging._group._group import Formation, Group
from peergrad.averaging._group._schema import SchemaLookup
from peergrad.averaging._matchmaking._invitations import InvitationCodec
from peergrad.averaging._matchmaking._limits import MatchmakingLimits
from peergrad.averaging._matchmaking._matchmaker import Matchmaker, Search, parse_availability
from peergrad.averaging._matchmaking._view import AvailabilityView
from peergrad.averaging._matchmaking._wire_pb2 import Availability, Idle, LeaderAnswer
from peergrad.averaging._membership._membership import Membership
from peergrad.averaging._membership._table import Attribute
from peergrad.p2p import PeerId
from peergrad.utils import ThreadOwner

_CHANNEL = "answer"


class _Availabilities(Attribute[Availability]):
    """It passes each offer on to `invitations`, since the next availability replaces it here."""

    def __init__(
        self,
        parse: Callable[[bytes, Availability | None], Availability],
        invitations: InvitationCodec,
    ) -> None:
        super().__init__("availability", parse)
        self._invitations = invitations

    def assume(self, peer: PeerId, value: Availability) -> None:
        super().assume(peer, value)
        if value.HasField("offer"):
            self._invitations.note_offer(peer, value.offer)


class Rendezvous:
    """Finds a group for one search at a time."""

    def __init__(
        self,
        membership: Membership,
        limits: MatchmakingLimits,
        *,
        group_size: int | None,
        min_peers: int,
        schema_of: SchemaLookup,
        on_group: Callable[[Group, bool], None],
    ) -> None:
        """`on_group(group, accepted)` hears of every group that names us."""
        self._membership = membership
        self._us, runtime = membership.node.peer_id, membership.node.runtime
        self._clock = runtime.clock
        self._is_capped = group_size is not None
        self._has_searched = False
        self._owner = ThreadOwner()
        invitations = InvitationCodec(limits.full_members)
        self._availability = availability = _Availabilities(self._parse, invitations)
        self._view = AvailabilityView(
            self._us, membership.table, availability, group_size=group_size, min_peers=min_peers
        )
        self._matchmaker = Matchmaker(
            self._us,
            self._view,
            invitations,
            runtime.random,
            limits,
            schema_of=schema_of,
            announce=lambda ours: membership.publish(availability, ours.SerializeToString()),
            send=lambda peer, answer: membership.send(peer, _CHANNEL, answer),
            on_group=on_group,
        )
        membership.add_attribute(availability, Availability(idle=Idle()).SerializeToString())
        membership.add_channel(_CHANNEL, self._receive, on_loss=invitations.forget)

    @property
    def peers(self) -> tuple[PeerId, ...]:
        """These averagers are linked to us. Any thread may ask."""
        return tuple(self._availability.copy())

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        """These averagers are in a group. Any thread may ask."""
        availabilities = self._availability.copy()
        return tuple(peer for peer, each in availabilities.items() if each.HasField("busy"))

    @property
    def next_search_id(self) -> int:
        return self._matchmaker.next_search_id

    @property
    def formation(self) -> Formation:
        """It is that of the last group that was found."""
        return self._matchmaker.formation

    async def find_group(self, search: Search) -> Group:
        """Raises `UsageError` if waiting cannot help. After any error, call `become_idle`."""
        assert self._owner.is_current()
        if self._is_capped and not self._has_searched:
            await self._membership.refresh()  # The grid is only as good as the list of the swarm.
        self._has_searched = True
        if search.wait_for is None:
            return await self._search(search)
        with search.wait_for.reporting_revisions(self._membership.changes.notify):
            return await self._search(search)

    def note_commit(self) -> None:
        if self._is_capped:
            self._view.advance_to(self._view.turn + 1)

    def note_abort(self, group: Group, reason: str, culprit: PeerId | None) -> None:
        self._matchmaker.note_abort(group, reason, culprit, self._clock())

    def become_idle(self) -> None:
        assert self._owner.is_current()
        self._matchmaker.become_idle()

    def describe_wait(self) -> str:
        return self._matchmaker.describe_wait()

    async def _search(self, search: Search) -> Group:
        membership, matchmaker = self._membership, self._matchmaker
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

    def _parse(self, data: bytes, _: Availability | None) -> Availability:
        availability = parse_availability(data)
        if self._is_capped and availability.HasField("offer"):
            grid = self._view.grid
            if availability.offer.swarm_size != (grid.size if grid else 0):
                self._membership.refresh_soon()
        return availability

    def _receive(self, sender: PeerId, message: bytes) -> None:
        assert self._owner.is_current()
        self._matchmaker.receive(sender, LeaderAnswer.FromString(message), self._clock())
        self._membership.changes.notify()
