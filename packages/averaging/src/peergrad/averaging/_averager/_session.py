"""The group that an averager is in, from matchmaking until the verdict on its round."""

import asyncio

from peergrad.averaging._allreduce._all_reduce import Exchanged
from peergrad.averaging._allreduce._contribution import Contribution
from peergrad.averaging._allreduce._lane import StagingAreas
from peergrad.averaging._allreduce._stalls import STALL_SECONDS
from peergrad.averaging._averager._call import Costs
from peergrad.averaging._averager._rounds import Rounds
from peergrad.averaging._commit._commit import Verdict
from peergrad.averaging._commit._table import CommitTable
from peergrad.averaging._commit._wire_pb2 import CommitMessage
from peergrad.averaging._group._group import Group
from peergrad.averaging._matchmaking._matchmaker import Search
from peergrad.averaging._matchmaking._rendezvous import Rendezvous
from peergrad.averaging._membership._membership import Membership
from peergrad.p2p import PeerId
from peergrad.utils import TaskOwner, UsageError, wait_at_most

# A group that was formed ahead keeps its members from other rounds, so it does not last for ever.
HOLD_GROUP_SECONDS = 120.0
COMMIT_CHANNEL = "commit"


class Session:
    """It takes an averager through one group at a time, and vetoes the rounds that it leaves."""

    def __init__(
        self,
        membership: Membership,
        name: str,
        tasks: TaskOwner,
        *,
        group_size: int | None,
        min_peers: int,
    ) -> None:
        self._membership = membership
        self._us, self._clock = membership.node.peer_id, membership.node.runtime.clock
        self._tasks = tasks
        self._rendezvous = Rendezvous(
            membership, group_size=group_size, min_peers=min_peers, on_group=self._on_group
        )
        self._commits = commits = CommitTable(
            self._us,
            self._clock,
            send=lambda to, what: membership.send(to, COMMIT_CHANNEL, what.SerializeToString()),
            on_decided=lambda round_id: self._rounds.release(round_id),
        )
        self._rounds: Rounds = Rounds(membership, name, commits)
        membership.add_channel(
            COMMIT_CHANNEL,
            lambda sender, data: commits.receive(sender, CommitMessage.FromString(data)),
            on_loss=commits.lose,
        )
        self._holding: asyncio.Task[None] | None = None
        self._is_open = False
        self.group: Group | None = None
        """We are in this group now."""

    @property
    def peers(self) -> tuple[PeerId, ...]:
        return self._rendezvous.peers

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        return self._rendezvous.busy_peers

    @property
    def round_in_doubt(self) -> str | None:
        """It names our current round if the others may commit it, or have, whatever we do now."""
        if self.group and (commit := self._commits.commit_of(self.group.id)):
            return self.group.id if commit.may_take_effect else None
        return None

    def open(self) -> None:
        self._rounds.open()
        self._is_open = True

    async def close(self) -> None:
        if self._is_open:
            self.rest()
            self._commits.say_goodbye()
            await self._rounds.close()

    async def was_committed(self, round_id: str) -> bool:
        if self._commits.commit_of(round_id) is None:
            raise UsageError(f"{round_id!r} is not one of this averager's recent rounds")
        return (await self._commits.verdict(round_id)).committed

    def describe_wait(self) -> str:
        return "a round is under way" if self.group else self._rendezvous.describe_wait()

    async def form_group(self, search: Search) -> Group:
        self._leave_group()
        return await self._rendezvous.find_group(search)

    def hold_group(self) -> None:
        """Stays in the group that was just formed, until a call uses it or its round aborts."""

        async def hold(group: Group) -> None:
            await wait_at_most(HOLD_GROUP_SECONDS, self._commits.verdict(group.id))
            self._holding = None
            self.rest()

        assert self.group is not None
        self._holding = self._tasks.spawn(hold(self.group))

    def claim(self, group: Group | None) -> None:
        """Begins a call that brings `group`, or none. Any other group that we hold is given up."""
        if self._holding is not None:
            self._holding.cancel()
            self._holding = None
        if group is None or self.group is None or group.id != self.group.id:
            self.rest()
        commit = group and self._commits.commit_of(group.id)
        if group and commit and commit.may_take_effect:
            raise UsageError(f"the group {group.id!r} has had its round; each round needs a new id")

    async def meet(self, group: Group) -> None:
        """Waits a while for the members of a group that matchmaking did not form."""
        if self._commits.commit_of(group.id) is None:
            others = [member for member in group.members if member != self._us]
            self._note_addresses(group)
            self._membership.keep_linked(others)
            linked = self._membership.table.linked
            are_linked = self._membership.changes.wait_until(lambda: linked.keys() >= set(others))
            await wait_at_most(STALL_SECONDS, are_linked)

    async def run_round(
        self, group: Group, contribution: Contribution, staging: StagingAreas, costs: Costs
    ) -> Exchanged | Verdict:
        self.group = group
        self._note_addresses(group)
        outcome = await self._rounds.run(group, contribution, staging, costs)
        if isinstance(outcome, Verdict):
            self._rendezvous.note_abort(group, outcome.reason, outcome.culprit)
        else:
            self._rendezvous.note_commit()
        return outcome

    def rest(self) -> None:
        """Ends a call, however it went."""
        self._leave_group()
        self._rendezvous.rest()

    def _on_group(self, group: Group, accepted: bool) -> None:
        self._commits.begin(group)
        if accepted:
            self.group = group
        else:
            self._commits.veto(group.id, f"{self._us} was no longer looking for a group")

    def _leave_group(self) -> None:
        """A round that we can still stop is aborted."""
        if self.group is not None:
            self._commits.veto(self.group.id, f"{self._us} left the round")
            self.group = None

    def _note_addresses(self, group: Group) -> None:
        for member, addresses in group.addresses.items():
            if member != self._us and member not in self._membership.table.linked:
                self._membership.node.add_addresses(member, addresses)
