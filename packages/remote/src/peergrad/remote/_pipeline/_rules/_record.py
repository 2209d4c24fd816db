"""A committed round leaves a record, which every member works out from the same reports."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from peergrad.optim import History, Ledger, ModelPart, Proposal
from peergrad.p2p import PeerId
from peergrad.remote._pipeline._rules._plan import Plan
from peergrad.remote._pipeline._rules._status import decode_history, encode_history, generation_of
from peergrad.remote._pipeline._settings import PipelineSettings
from peergrad.remote._pipeline._wire_pb2 import MemberReport
from peergrad.utils import ProtocolError, deserialize

Reports: TypeAlias = Mapping[PeerId, MemberReport]


@dataclass(frozen=True, kw_only=True)
class RoundRecord:
    """This is all of a run's state that belongs to no stage. Checkpoints hold it."""

    origin: bytes
    """It is the id of the run's first round."""
    id: bytes
    history: History
    ledger: Ledger
    factor: float | None = None
    """The summed gradients are multiplied by this. With None, the round was no step."""
    loss: float | None = None
    """It is the mean over the latest step."""
    is_saved: bool = False
    """Every peer with a folder saves its stage after this round."""
    saved: History | None = None
    """This is the latest history of which every stage is known to be on some disk."""

    def to_tree(self) -> dict[str, Any]:
        histories = {"history": encode_history(self.history), "saved": encode_history(self.saved)}
        return vars(self) | histories | {"ledger": self.ledger.to_tree()}

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case {
                "origin": bytes(origin),
                "id": bytes(round_id),
                "history": bytes(encoded),
                "ledger": ledger,
                "factor": float() | None as factor,
                "loss": float() | None as loss,
                "is_saved": bool(is_saved),
                "saved": bytes(saved),
            } if (history := decode_history(encoded)) and math.isfinite(factor or 0):
                return cls(
                    origin=origin,
                    id=round_id,
                    history=history,
                    ledger=Ledger.from_tree(ledger),
                    factor=factor,
                    loss=loss,
                    is_saved=is_saved,
                    saved=decode_history(saved),
                )
        raise ProtocolError("the record of a round is malformed")


def are_consistent(plan: Plan, reports: Reports) -> bool:
    """Tells whether each stage has counted the same micro-batches, each of them once."""
    if reports.keys() != plan.members.keys():
        return False
    counted = [sorted(i for peer in each for i in reports[peer].counted) for each in plan.replicas]
    amounts = [amount for each in reports.values() for amount in (each.weight, each.norm)]
    is_same = all(each == sorted(set(counted[0])) for each in counted)
    return is_same and all(amount >= 0 for amount in amounts)


def mean_loss(reports: Reports) -> float:
    weight = sum(each.weight for each in reports.values())
    return sum(each.weighted_loss for each in reports.values()) / weight if weight else math.nan


def dissenters(plan: Plan, reports: Reports) -> list[PeerId]:
    """Returns the members whose weights differ from those of most of their stage."""
    found = []
    for replicas in plan.replicas:
        [(usual, _)] = Counter(reports[peer].digest for peer in replicas).most_common(1)
        found += [peer for peer in replicas if reports[peer].digest != usual]
    return found


def next_record(
    last: RoundRecord | None, plan: Plan, reports: Reports, settings: PipelineSettings
) -> RoundRecord:
    if last is None:
        first = History(digest=hashlib.blake2b(plan.id, digest_size=16).digest())
        last = RoundRecord(origin=plan.id, id=b"", history=first, ledger=Ledger())
    proposals = {str(p): Proposal.from_tree(deserialize(e.proposal)) for p, e in reports.items()}
    weight = sum(each.weight for each in reports.values())
    has_counted = any(each.counted for each in reports.values())
    ledger = last.ledger.after(proposals, counted=proposals if has_counted else ())
    totals = [ledger.total_steps, *(each.total_steps for each in proposals.values())]
    ledger = replace(ledger, total_steps=max(filter(None, totals), default=None))

    if weight:
        history = last.history.extend(sum(each.samples for each in reports.values()), plan.id)
    else:
        history = last.history.extend_by_empty_round(plan.id)
    if plan.generation > generation_of(history):
        history = replace(history, stage=2 * plan.generation).with_new_lineage()
    is_asked_to_end = any(each.ends_run for each in proposals.values())
    history = history.with_end(
        is_asked_to_end or ledger.has_all_data or ledger.has_all_steps(history.step)
    )
    wishes = [each.wants_save for each in reports.values() if each.HasField("wants_save")]
    return RoundRecord(
        origin=last.origin,
        id=plan.id,
        history=history,
        ledger=ledger,
        factor=_factor_for(weight, plan, reports, settings) if weight else None,
        loss=mean_loss(reports) if weight else last.loss,
        # The peer with the slowest disk sets the pace.
        is_saved=history.is_final or (weight > 0 and all(wishes) and bool(wishes)),
        saved=_latest_saved(plan, reports) or last.saved,
    )


def _factor_for(weight: float, plan: Plan, reports: Reports, settings: PipelineSettings) -> float:
    """Each backward pass has divided by the target, since the real weight was not known yet."""
    factor = settings.target / weight
    if settings.max_grad_norm is None:
        return factor
    norms = [reports[replicas[0]].norm for replicas in plan.replicas]
    norm = factor * math.sqrt(sum(each * each for each in norms))
    return factor * ModelPart.clipping_factor(norm, settings.max_grad_norm)


def _latest_saved(plan: Plan, reports: Reports) -> History | None:
    saved = [{each for peer in peers for each in reports[peer].saved} for peers in plan.replicas]
    everywhere = filter(None, map(decode_history, sorted(set.intersection(*saved))))
    return max(everywhere, key=lambda each: each.progress, default=None)
