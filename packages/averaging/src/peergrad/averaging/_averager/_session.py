"""A session joins the three parts of a round: matchmaking, the all-reduce and the commit.

It is in at most one group at a time, from matchmaking until the call is done with that round. Each
group that names us has a commit, and one that we do not finish is vetoed, so no member waits for us
in vain. A commit that we can no longer stop goes on in the table after its call has ended.
"""

import asyncio

from peergrad.averaging._allreduce._all_reduce import AllReduce, AllReduceContext, AllReduceResult
from peergrad.averaging._allreduce._bandwidth import BandwidthEstimator
from peergrad.averaging._allreduce._costs import CostMeter
from peergrad.averaging._allreduce._header_channel import HeaderChannel
from peergrad.averaging._allreduce._headers import new_header
from peergrad.averaging._allreduce._inbound import InboundStreams, protocol_id
from peergrad.averaging._allreduce._input import PreparedInput
from peergrad.averaging._allreduce._segments import StagingAreas
from peergrad.averaging._allreduce._whole import read_whole, travels_whole
from peergrad.averaging._averager._config import AveragerConfig
from peergrad.averaging._commit._commit import RoundVerdict
from peergrad.averaging._commit._table import CommitTable
from peergrad.averaging._commit._wire_pb2 import CommitMessage
from peergrad.averaging._errors import AllReduceError
from peergrad.averaging._group._group import Formation, Group
from peergrad.averaging._group._schema import MAX_SCHEMA_BYTES
from peergrad.averaging._matchmaking._matchmaker import Search
from peergrad.averaging._matchmaking._rendezvous import Rendezvous
from peergrad.averaging._membership._membership import Membership
from peergrad.averaging._membership._table import Attribute
from peergrad.p2p import PeerId, Stream
from peergrad.utils import (
    AcyclicTaskGroup,
    ProtocolError,
    TaskOwner,
    ThreadOwner,
    UsageError,
    drop_tracebacks,
    wait_at_most,
)

COMMIT_CHANNEL = "commit"
HEADER_CHANNEL = "header"


class Session:
    """It takes an averager through one group at a time, and vetoes the rounds that it leaves."""

    def __init__(
        self, membership: Membership, name: str, config: AveragerConfig, tasks: TaskOwner
    ) -> None:
        self._membership, self._node = membership, membership.node
        self._us, self._limits = membership.node.peer_id, config.limits
        self._protocol = protocol_id(name)
        self._tasks = tasks
        self._owner = ThreadOwner()
        self._our_schema = b""
        self._schemas = Attribute("schema", _parse_schema)
        membership.add_attribute(self._schemas, self._our_schema)
        self._rendezvous = Rendezvous(
            membership,
            self._limits.matchmaking,
            group_size=config.group_size,
            min_peers=config.min_peers,
            schema_of=self._schema_of,
            on_group=self._on_group,
        )
        self._commits = commits = CommitTable(
            self._us,
            self._node.runtime.clock,
            self._limits.commit,
            send=lambda to, what: membership.send(to, COMMIT_CHANNEL, what.SerializeToString()),
            on_decided=self._on_decided,
        )
        membership.add_channel(
            COMMIT_CHANNEL,
            lambda sender, data: commits.receive(sender, CommitMessage.FromString(data)),
            on_loss=commits.lose,
        )
        self._inbound = InboundStreams(
            self._limits.all_reduce,
            is_known=commits.is_known,
            is_over=commits.is_over,
            veto=commits.veto,
        )
        self._headers = HeaderChannel(
            self._limits.all_reduce,
            send=lambda to, what: membership.send(to, HEADER_CHANNEL, what),
            is_over=commits.is_over,
            on_late=commits.repeat_veto,
        )
        membership.add_channel(HEADER_CHANNEL, self._headers.receive, on_loss=self._headers.lose)
        self.bandwidth = BandwidthEstimator()
        self._context = AllReduceContext(
            us=self._us,
            runtime=self._node.runtime,
            limits=self._limits.all_reduce,
            inbound=self._inbound,
            bandwidth=self.bandwidth,
            headers=self._headers,
            schema_of=self._schema_of,
            link=membership.link,
            open_stream=self._open_stream,
        )
        self._holding: asyncio.Task[None] | None = None
        self._all_reduce: AllReduce | None = None
        self._formation = Formation()
        self._is_open = False
        self.group: Group | None = None
        """We are in this group. Any thread may read it."""

    @property
    def peers(self) -> tuple[PeerId, ...]:
        return self._rendezvous.peers

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        return self._rendezvous.busy_peers

    @property
    def round_in_doubt(self) -> str | None:
        """It names our current round if the others may commit it, or have, whatever we do."""
        if self.group and (commit := self._commits.commit_of(self.group.id)):
            return self.group.id if commit.may_take_effect else None
        return None

    def open(self) -> None:
        self._node.add_handler(self._protocol, self._inbound.accept)
        self._is_open = True

    async def close(self) -> None:
        if self._is_open:  # If not, the handler is another averager's.
            self.end_call()
            self._commits.pass_on_commit()
            await self._node.remove_handler(self._protocol)

    async def was_committed(self, round_id: str) -> bool:
        if not self._commits.is_known(round_id):
            raise UsageError(f"{round_id!r} is not one of this averager's recent rounds")
        return (await self._commits.verdict(round_id)).committed

    def describe_wait(self) -> str:
        if self.group is None:
            return self._rendezvous.describe_wait()
        if self._all_reduce is not None:
            return f"a round is under way: {self._all_reduce.describe_wait()}"
        return f"a round is under way: {self.describe_verdict(self.group.id)}"

    def describe_verdict(self, round_id: str) -> str:
        commit = self._commits.commit_of(round_id)
        if commit is None or commit.verdict is not None:
            return "this peer is working on its tensors"
        return f"the verdict needs a word from {', '.join(map(str, commit.awaited))}"

    def begin_call(self, group: Group | None) -> None:
        """Begins a call that brings `group`, or none. Any other group that we hold is given up."""
        assert self._owner.is_current()
        if self._holding is not None:
            self._tasks.cancel(self._holding)
            self._holding = None
        if group is None or self.group is None or group.id != self.group.id:
            self.end_call()
        commit = group and self._commits.commit_of(group.id)
        if group and commit and commit.may_take_effect:
            raise UsageError(f"the group {group.id!r} has had its round; each round needs a new id")

    def end_call(self) -> None:
        """Leaves any group, and tells the others that we are idle."""
        assert self._owner.is_current()
        self._leave_group()
        self._rendezvous.become_idle()

    def publish_schema(self, schema: bytes) -> None:
        """Call it before any offer or header that has the digest of `schema`."""
        self._our_schema = schema
        self._membership.publish(self._schemas, schema)

    async def send_ahead(self, ours: PreparedInput, staging: StagingAreas) -> None:
        """Sends small tensors to the last group's members. The next search must follow at once."""
        limits, members = self._limits.all_reduce, self._rendezvous.formation.search_ids
        if not travels_whole(ours, staging.plain, len(members), limits):
            return
        if len(members) * len(ours.attachment) > limits.max_whole_bytes:
            return  # Our offer would have to wait behind it.
        values = await read_whole(ours, staging.plain, self._node.runtime.offload)
        self._leave_group()
        if not self._commits.has_undecided:
            header = new_header(ours, search_id=self._rendezvous.next_search_id)
            header.values.extend(values)
            linked = self._membership.table.linked
            self._headers.send_early(header, [peer for peer in members if peer in linked])

    async def form_group(self, search: Search) -> Group:
        self._leave_group()
        group = await self._rendezvous.find_group(search)
        assert self.group is group
        return group

    def hold_group(self) -> None:
        """Stays in the group that was just formed, until a call uses it or its round aborts."""

        async def hold(group: Group) -> None:
            await wait_at_most(self._limits.hold_group_seconds, self._commits.verdict(group.id))
            self._holding = None
            self.end_call()

        assert self.group is not None
        assert self._holding is None
        self._holding = self._tasks.spawn_vital(hold(self.group))

    async def meet(self, group: Group) -> None:
        """Waits a while for the members of a group that matchmaking did not form."""
        if not self._commits.is_known(group.id):
            others = [member for member in group.members if member != self._us]
            self._note_addresses(group)
            self._membership.keep_linked(others)
            linked = self._membership.table.linked
            are_linked = self._membership.changes.wait_until(lambda: linked.keys() >= set(others))
            await wait_at_most(self._limits.meet_seconds, are_linked)

    async def run_round(
        self, group: Group, ours: PreparedInput, staging: StagingAreas, costs: CostMeter
    ) -> AllReduceResult | RoundVerdict:
        """Returns once the round has committed, with the mean staged, or with why it aborted."""
        assert self.group is None or self.group.id == group.id, "we are still in another group"
        self.group = group
        self._note_addresses(group)
        self._commits.begin(group)
        if not self._commits.is_over(group.id):
            all_reduce = AllReduce(self._context, group, ours, staging, costs, self._formation)
            if result := await self._run_until_verdict(group.id, all_reduce, costs):
                self._rendezvous.note_commit()
                return result
        verdict = await self._commits.verdict(group.id)
        self._rendezvous.note_abort(group, verdict.reason, verdict.culprit)
        return verdict

    async def _run_until_verdict(
        self, round_id: str, all_reduce: AllReduce, costs: CostMeter
    ) -> AllReduceResult | None:
        """Returns None if the round aborts, which also stops the all-reduce."""
        try:
            async with AcyclicTaskGroup() as tasks:
                taking_part = tasks.create_task(self._take_part(round_id, all_reduce, costs))
                if (await self._commits.verdict(round_id)).committed:
                    return await taking_part
                taking_part.cancel()
        except* UsageError as errors:  # The caller gets it bare, and leaves the round.
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return None

    async def _take_part(
        self, round_id: str, all_reduce: AllReduce, costs: CostMeter
    ) -> AllReduceResult | None:
        self._all_reduce = all_reduce
        try:
            with costs.timing("exchange"):
                result = await all_reduce.run()
        except AllReduceError as error:
            self._commits.veto(round_id, str(error), error.culprit)
            drop_tracebacks(error)  # They hold the round's tensors, and are in reference cycles.
            return None
        finally:
            self._all_reduce = None
        with costs.timing("commit"):
            self._commits.finish(round_id, result.digest)
            await self._commits.verdict(round_id)
        return result

    async def _open_stream(self, member: PeerId) -> Stream:
        await self._membership.flush(member)  # Our header must not wait behind our values.
        # Nor may our stream wait for an answer that is behind the member's values.
        return await self._node.open_stream(member, self._protocol, lazy=True)

    def _schema_of(self, peer: PeerId) -> bytes:
        return self._our_schema if peer == self._us else self._schemas.values.get(peer, b"")

    def _on_group(self, group: Group, accepted: bool) -> None:
        self._commits.begin(group)
        if accepted:
            assert self.group is None, "we search only outside a group"
            self.group, self._formation = group, self._rendezvous.formation
        else:
            self._commits.veto(group.id, f"{self._us} was no longer looking for a group")

    def _on_decided(self, round_id: str) -> None:
        self._inbound.release(round_id)
        self._headers.release(round_id)

    def _leave_group(self) -> None:
        """A round that we can still stop is aborted."""
        if self.group is not None:
            self._commits.veto(self.group.id, f"{self._us} left the round")
            self.group, self._formation = None, Formation()

    def _note_addresses(self, group: Group) -> None:
        for member, addresses in group.addresses.items():
            if member != self._us and member not in self._membership.table.linked:
                self._node.add_addresses(member, addresses)


def _parse_schema(data: bytes, _: bytes | None) -> bytes:
    if len(data) > MAX_SCHEMA_BYTES:
        raise ProtocolError(f"its schema takes {len(data):,} bytes")
    return data
