"""Wires matchmaking and rounds to the links between averagers."""

import asyncio
import contextlib
from collections.abc import Collection
from urllib.parse import quote

from peergrad.averaging._allreduce._all_reduce import Exchanged
from peergrad.averaging._allreduce._contribution import Contribution
from peergrad.averaging._allreduce._lane import StagingAreas
from peergrad.averaging._allreduce._stalls import STALL_SECONDS
from peergrad.averaging._averager._call import Costs
from peergrad.averaging._averager._rounds import Rounds
from peergrad.averaging._commit._commit import Verdict
from peergrad.averaging._group._group import Group
from peergrad.averaging._matchmaking._matchmaker import Matchmaker, Search
from peergrad.averaging._matchmaking._swarm_view import SwarmView
from peergrad.averaging._membership._directory import Directory
from peergrad.averaging._membership._links import Links
from peergrad.averaging._membership._roster import Roster
from peergrad.averaging._wire_pb2 import Control
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import NetworkError, PeerError, TaskOwner, UsageError

# In a larger swarm with `group_size`, a peer links only to those that it meets in its lines.
MAX_FULLY_LINKED_PEERS = 64
# A group that was formed ahead keeps its members from other rounds, so it does not last for ever.
HOLD_GROUP_SECONDS = 120.0


class Session:
    """One averager's dealings with the others of its name, one round at a time."""

    def __init__(
        self,
        node: AsyncNode,
        directory: Directory,
        name: str,
        tasks: TaskOwner,
        *,
        group_size: int | None,
        min_peers: int,
    ) -> None:
        self._node, us, suffix = node, node.peer_id, quote(name, safe="")
        self._clock = node.runtime.clock
        self._tasks = tasks
        self._mesh = mesh = Links(node, f"/peergrad/averaging/1/{suffix}", self)
        self._roster = Roster(node, directory, mesh, self, tasks)
        self._view = SwarmView(us, group_size, min_peers)
        self._matchmaker = Matchmaker(
            us, self._view, group_size, node.runtime.random, send=mesh.send, on_group=self._on_group
        )
        self._rounds = Rounds(
            node, f"/peergrad/exchange/1/{suffix}", send=mesh.send, link=self._link
        )
        self._ledger = self._rounds.ledger
        self._is_capped = group_size is not None
        self._changed = asyncio.Event()
        self._holding: asyncio.Task[None] | None = None
        self._opened = self._has_searched = False
        self.group: Group | None = None
        """The group that we are in now."""

    @property
    def peers(self) -> tuple[PeerId, ...]:
        return tuple(self._mesh.links)

    @property
    def listed_peers(self) -> tuple[PeerId, ...]:
        return tuple(self._view.listed)

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        return self._view.busy

    @property
    def round_in_doubt(self) -> str | None:
        """Our current round, if the others may commit it, or have, whatever we do now."""
        if self.group and (commit := self._ledger.commit_of(self.group.id)):
            return self.group.id if commit.may_take_effect else None
        return None

    async def open(self) -> None:
        self._mesh.open()
        self._opened = True
        self._rounds.open()
        await self._roster.open()

    async def close(self) -> None:
        if self._opened:
            self.rest()
            await self._rounds.close()
            await self._mesh.close()
            await self._roster.close()

    async def was_committed(self, round_id: str) -> bool:
        if self._ledger.commit_of(round_id) is None:
            raise UsageError(f"{round_id!r} is not one of this averager's recent rounds")
        return (await self._ledger.verdict(round_id)).committed

    def describe_wait(self) -> str:
        return "a round is under way" if self.group else self._matchmaker.describe_wait()

    async def form_group(self, search: Search) -> Group:
        matchmaker = self._matchmaker
        self._leave_group()
        if not self._has_searched and self._is_capped:
            await self._roster.refresh()  # The grid is only as good as the list of the swarm.
        self._has_searched = True
        matchmaker.seek(search, self._clock())
        while True:
            matchmaker.poll(self._clock())
            if isinstance(matchmaker.outcome, Group):
                return matchmaker.outcome
            if matchmaker.outcome is not None:
                raise matchmaker.outcome
            if self._is_capped:
                line = matchmaker.line
                self._tend(sorted(line.peers - {self._node.peer_id}) if line else self._view.listed)
            await self._wait_for_change(matchmaker.wake_at)

    def hold_group(self) -> None:
        """Stays in the group that was just formed, until a call uses it or its round aborts."""

        async def hold(group: Group) -> None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ledger.verdict(group.id), HOLD_GROUP_SECONDS)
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
        commit = group and self._ledger.commit_of(group.id)
        if group and commit and commit.may_take_effect:
            raise UsageError(f"the group {group.id!r} has had its round; each round needs a new id")

    async def meet(self, group: Group) -> None:
        """Waits a while for the members of a group that matchmaking did not form."""
        if self._ledger.commit_of(group.id) is None:
            others = [member for member in group.members if member != self._node.peer_id]
            self._note_addresses(group)
            self._tend(others)
            give_up_at = self._clock() + STALL_SECONDS
            while not self._mesh.links.keys() >= set(others) and self._clock() < give_up_at:
                await self._wait_for_change(give_up_at)

    async def run_round(
        self, group: Group, contribution: Contribution, staging: StagingAreas, costs: Costs
    ) -> Exchanged | Verdict:
        self.group = group
        self._note_addresses(group)
        outcome = await self._rounds.run(group, contribution, staging, costs)
        if isinstance(outcome, Verdict):
            self._matchmaker.note_abort(group, outcome.reason, outcome.culprit, self._clock())
        elif self._is_capped:
            self._view.turn += 1
        return outcome

    def rest(self) -> None:
        """Ends a call, however it went."""
        self._leave_group()
        self._matchmaker.rest()

    # For the mesh.

    def link_up(self, peer: PeerId) -> None:
        self._view.link_up(peer)
        self._matchmaker.greet(peer)
        self._roster.tend(peer)
        self._changed.set()

    def link_down(self, peer: PeerId) -> None:
        self._view.link_down(peer)
        self._ledger.lose(peer)
        self._changed.set()

    def receive(self, sender: PeerId, message: Control) -> None:
        if message.HasField("commit"):
            self._ledger.receive(sender, message.commit)
            return
        self._matchmaker.receive(sender, message)
        self._changed.set()
        if self._is_capped and message.HasField("offer"):
            grid = self._view.grid
            if message.offer.swarm_size != (grid.size if grid else 0):
                self._roster.refresh_soon()

    # For the roster.

    def listed(self, peers: Collection[PeerId]) -> None:
        self._view.set_listed(peers)
        if not self._is_capped or len(peers) < MAX_FULLY_LINKED_PEERS:
            self._tend(peers)
        self._changed.set()

    def link_failed(self, peer: PeerId, *, has_left: bool) -> None:
        self._view.link_failed(peer, has_left=has_left)
        if has_left and self._is_capped and peer in self._view.listed:
            self._roster.refresh_soon()
        self._changed.set()

    def _on_group(self, group: Group, accepted: bool) -> None:
        self._ledger.begin(group)
        if accepted:
            self.group = group
        else:
            self._ledger.veto(group.id, f"{self._node.peer_id} was no longer looking for a group")

    def _leave_group(self) -> None:
        """A round that we can still stop is aborted."""
        if self.group is not None:
            self._ledger.veto(self.group.id, f"{self._node.peer_id} left the round")
            self.group = None

    async def _link(self, member: PeerId) -> None:
        self._roster.tend(member)
        try:
            await self._mesh.link(member)
        except (NetworkError, PeerError) as error:
            if member not in self._mesh.links:
                self.link_failed(member, has_left=isinstance(error, PeerError))
            raise

    def _note_addresses(self, group: Group) -> None:
        for member, addresses in group.addresses.items():
            if member != self._node.peer_id and member not in self._mesh.links:
                self._node.add_addresses(member, addresses)

    def _tend(self, peers: Collection[PeerId]) -> None:
        for peer in peers:
            self._roster.tend(peer)

    async def _wait_for_change(self, until: float | None) -> None:
        self._changed.clear()
        # Never less than a millisecond, which is all that some loops can tell apart.
        delay = None if until is None else max(until - self._clock(), 0.001)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(delay):
                await self._changed.wait()
