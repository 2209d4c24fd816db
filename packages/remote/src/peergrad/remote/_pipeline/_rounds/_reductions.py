"""Averages a round's gradients within each stage and each tie, and commits it over all stages.

Each of these is a round of the averager in a given group. The commit is the last: it averages
nothing, and its attachments carry the members' reports, so that all or none of them have those.
Members enter a group only when all its members say that they are ready, since the averager would
take one that is still computing for one that has stalled.
"""

import contextlib
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from peergrad.averaging import (
    AsyncAverager,
    EncodedTensors,
    Group,
    Lossless,
    NoContributorsError,
    RoundFailedError,
    RoundResult,
)
from peergrad.optim import decode_tree, encode_tree
from peergrad.p2p import PeerId, parse_protobuf
from peergrad.remote._pipeline._local._stage import LocalStage, StageUpdate
from peergrad.remote._pipeline._rounds._attempt import (
    AttemptContext,
    BrokenPlanError,
    LostWorkError,
)
from peergrad.remote._pipeline._rules._plan import Plan
from peergrad.remote._pipeline._rules._record import Reports
from peergrad.remote._pipeline._rules._status import ReplicaActivity
from peergrad.remote._pipeline._wire_pb2 import MemberReport
from peergrad.utils import ProtocolError, race


class Reductions:
    """Plays this peer's part in those of one plan. All members number them alike."""

    def __init__(
        self,
        context: AttemptContext,
        averager: AsyncAverager,
        plan: Plan,
        stage: LocalStage,
        require_intact: Callable[[], None],
    ) -> None:
        self._averager, self._plan, self._stage = averager, plan, stage
        self._roster, self._compute = context.roster, context.compute
        self._tied, self._require_intact = context.settings.tied, require_intact
        self._stage_sets = sorted({tuple(tie) for tie in self._tied})
        self.results: list[RoundResult] = []

    async def average(self, *, contributes: bool) -> StageUpdate:
        """Returns our stage's part of the step, and leaves our own sums as they are."""
        plan, stage, update = self._plan, self._stage, StageUpdate()
        trained = [i for i, each in enumerate(stage.part.parameters) if each.requires_grad]
        if plan.trains:
            own = [each for each in trained if each not in stage.ties.values()]
            await self._average_stage(own, update, contributes=contributes)
        for number, stages in enumerate(self._stage_sets):
            tied = [at for tie, at in stage.ties.items() if tuple(self._tied[tie]) == stages]
            members = [peer for each in stages for peer in plan.replicas[each]]
            if plan.trains and (indices := [each for each in tied if each in trained]):
                await self._sum(1 + 2 * number, members, indices, update, contributes=contributes)
            if tied and (plan.history is None or plan.checks_weights):
                await self._copy_first(2 + 2 * number, members, tied, update)
        return update

    async def commit(self, report: MemberReport) -> Reports:
        """Returns the reports of all members, once the round has committed."""
        roster, number = self._roster, 1 + 2 * len(self._stage_sets)
        roster.enter(ReplicaActivity.COMMITTING, reductions=number + 1)
        group = await self._meet(number, list(self._plan.members))
        attachment = report.SerializeToString(deterministic=True)
        call = self._averager.average(
            [torch.zeros(1)], group=group, attachment=attachment, retry=False
        )

        def require_no_withdrawal() -> None:
            """The commit may well survive a member that it loses, so it is left to decide that."""
            if not self._averager.in_round or self._plan.withdrawn_member(roster.statuses):
                self._require_intact()

        try:
            result = await self._unless_broken(call, require_no_withdrawal)
        except BrokenPlanError:
            if (in_doubt := self._averager.round_in_doubt) is not None:
                await self._averager.was_committed(in_doubt)
            raise
        return {p: parse_protobuf(MemberReport, each) for p, each in result.attachments.items()}

    async def _average_stage(
        self, indices: list[int], update: StageUpdate, *, contributes: bool
    ) -> None:
        members, sums = self._plan.replicas[self._stage.index], self._stage.gradients.sums
        buffers = await self._compute(self._stage.part.take_buffers)
        if len(members) == 1:
            update.gradients.update({index: sums[index] for index in indices if index in sums})
            changed, replaced = tuple(buffers.changed), buffers.replacements
        else:
            changed, replaced = await self._sum(
                0,
                members,
                indices,
                update,
                contributes=contributes,
                replacements=buffers.replacements,
                buffers=buffers.tensors,
                changed=buffers.changed,
            )
        update.buffers.update({index: buffers.tensors[index] for index in changed} | replaced)

    async def _sum(
        self,
        number: int,
        members: Sequence[PeerId],
        indices: list[int],
        update: StageUpdate,
        *,
        contributes: bool,
        replacements: dict[int, Any] | None = None,
        **buffers: Any,
    ) -> tuple[tuple[int, ...], dict[int, Any]]:
        """Adds the sums to `update`. Returns the buffers that took a mean, and those replaced."""
        gradients = self._stage.gradients
        encoded = await self._compute(partial(gradients.encode, indices, contributes=contributes))
        # As in plain torch, a weight that no micro-batch has used is not stepped.
        flags = bytes(index in gradients.sums for index in indices)
        attachment = encode_tree([flags, replacements or {}])
        group = await self._meet(number, members)
        call = self._averager.average(
            encoded,
            group=group,
            weight=float(contributes),
            attachment=attachment,
            retry=False,
            **buffers,
        )
        with contextlib.suppress(NoContributorsError):
            result = await self._unless_broken(call, self._require_intact)
            if result.excluded:
                raise LostWorkError(f"a replica was left out: {min(result.excluded.values())}")
            used, replaced = _read_attachments(result)
            update.gradients.update(
                await self._compute(partial(gradients.decode, indices, result, used))
            )
            return result.changed, replaced
        return (), {}

    async def _copy_first(
        self, number: int, members: Sequence[PeerId], indices: list[int], update: StageUpdate
    ) -> None:
        part, is_first = self._stage.part, members[0] == self._roster.us

        def encode() -> EncodedTensors:
            values = [part.read(index) for index in indices]
            encoded = EncodedTensors(values, [Lossless()] * len(values))
            for each in values if is_first else ():
                encoded.add(each)
            encoded.finish()
            return encoded

        encoded, group = await self._compute(encode), await self._meet(number, members)
        call = self._averager.average(encoded, group=group, weight=float(is_first), retry=False)
        result = await self._unless_broken(call, self._require_intact)
        update.weights.update({index: result.payloads[at][0] for at, index in enumerate(indices)})

    async def _meet(self, number: int, members: Sequence[PeerId]) -> Group:
        roster, plan = self._roster, self._plan
        roster.update(reductions=number + 1)

        def late() -> list[PeerId]:
            self._require_intact()
            statuses = ((peer, roster.statuses[peer]) for peer in members)
            return [
                p for p, each in statuses if each.plan_id != plan.id or each.reductions <= number
            ]

        def describe() -> str:
            statuses = roster.statuses
            peer = min(members, key=lambda p: statuses[p].reductions if p in statuses else -1)
            return f"{peer} of stage {plan.members[peer].stage} has not finished its part"

        await roster.wait_until(lambda: not late(), describe)
        return Group(id=f"{plan.id.hex()}/{number}", members=members)

    async def _unless_broken(
        self, call: Coroutine[Any, Any, RoundResult], require_intact: Callable[[], None]
    ) -> RoundResult:
        try:
            result = await race(call, self._roster.changes.wait_until(require_intact))
        except RoundFailedError as error:
            raise BrokenPlanError(str(error)) from None
        assert result is not None
        self.results.append(replace(result, payloads={}))
        return result


def _read_attachments(result: RoundResult) -> tuple[set[int], dict[int, Any]]:
    """Returns the positions that any member has used, and the buffers that were replaced."""
    used: set[int] = set()
    replaced: dict[int, Any] = {}
    for peer in sorted(result.attachments):
        match decode_tree(result.attachments[peer]):
            case [bytes(flags), dict(replacements)]:
                used |= {position for position, flag in enumerate(flags) if flag}
                replaced |= replacements
            case _:
                raise ProtocolError(f"{peer} has described its gradients wrongly")
    return used, replaced
