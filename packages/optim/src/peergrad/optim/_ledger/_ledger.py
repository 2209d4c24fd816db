"""Defines the ledger, what each member asks of it, and how a round takes it to the next."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

from peergrad.optim._ledger._deal import Deal, LeaseReport
from peergrad.utils import ProtocolError


@dataclass(frozen=True)
class Metric:
    """This is a value of the run's metric, which `Optimizer.submit_metric` describes."""

    step: int
    """It was measured at this global step."""
    value: float


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """This is one member's say in the next ledger. It travels in the round's metadata."""

    total_steps: int | None = None
    ends_run: bool = False
    needs_round: bool = False
    """If so, the round commits even if nobody has samples, as an *empty round*."""
    repeated_samples: int = 0
    """Earlier rounds have counted this much of its weight, for other fragments of the model."""
    lease: LeaseReport | None = None
    metric: Metric | None = None

    def to_tree(self) -> Any:
        lease, metric = self.lease and self.lease.to_tree(), self.metric and astuple(self.metric)
        return [
            self.total_steps,
            self.ends_run,
            self.needs_round,
            self.repeated_samples,
            lease,
            metric,
        ]

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        """A malformed one is blank. Every member reads the same, so they still agree."""
        match tree:
            case [int() | None as total, bool(ends), bool(needs), int(repeated), lease, metric]:
                with suppress(ProtocolError):
                    return cls(
                        total_steps=total,
                        ends_run=ends,
                        needs_round=needs,
                        repeated_samples=max(repeated, 0),
                        lease=None if lease is None else LeaseReport.from_tree(lease),
                        metric=_parse_metric(metric),
                    )
        return cls()


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """It is immutable. It is part of the shared state, so joiners and checkpoints get it."""

    total_steps: int | None = None
    deal: Deal | None = None
    metric: Metric | None = None
    is_closing: bool = False
    """The run came to its end in the round of one fragment, so one more round takes in the rest."""

    def after(self, proposals: Mapping[str, Proposal], counted: Collection[str]) -> "Ledger":
        """Returns the ledger after a round of these members, whose mean has those in `counted`."""
        totals = (each.total_steps for each in proposals.values() if each.total_steps)
        reports = {peer: each.lease for peer, each in sorted(proposals.items()) if each.lease}
        deal = self.deal
        if deal is None and reports:
            schedules = dict.fromkeys(each.schedule for each in reports.values())
            votes = {s: sum(each.fits(s) for each in reports.values()) for s in schedules}
            deal = Deal.of(max(votes, key=votes.__getitem__))
        if not counted and any(each.ends_run for each in proposals.values()):
            deal = self.deal  # The end has left all samples out, which is not to drop them.
        elif deal is not None:
            deal = deal.after(reports, counted)
        # Only a step can act on a metric, so the members of an empty round propose theirs again.
        metric = self._next_metric(proposals.values()) if counted else self.metric
        total_steps = self.total_steps or max(totals, default=None)
        return replace(self, total_steps=total_steps, deal=deal, metric=metric)

    @property
    def has_all_data(self) -> bool:
        return self.deal is not None and self.deal.is_exhausted

    def has_all_steps(self, scheduler_steps: int) -> bool:
        return self.total_steps is not None and scheduler_steps >= self.total_steps

    @property
    def metric_step(self) -> int:
        return -1 if self.metric is None else self.metric.step

    def to_tree(self) -> dict[str, Any]:
        """It is empty for a run that uses none of this, whose state keeps the digest it had."""
        deal, metric = self.deal and self.deal.to_tree(), self.metric and astuple(self.metric)
        parts = {"total_steps": self.total_steps, "deal": deal, "metric": metric}
        parts |= {"is_closing": self.is_closing or None}
        return {key: each for key, each in parts.items() if each is not None}

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        if not isinstance(tree, dict) or not isinstance(tree.get("total_steps", 0), int):
            raise ProtocolError("a ledger is malformed")
        return cls(
            total_steps=tree.get("total_steps"),
            metric=_parse_metric(tree.get("metric")),
            deal=Deal.from_tree(tree["deal"]) if "deal" in tree else None,
            is_closing=bool(tree.get("is_closing")),
        )

    def _next_metric(self, proposals: Iterable[Proposal]) -> Metric | None:
        # A slow peer's value may come a round after the others', and must not count again.
        news = [p.metric for p in proposals if p.metric and p.metric.step > self.metric_step]
        if not news:
            return self.metric
        step = max(each.step for each in news)
        # This mean is exact, and so does not depend on the order. NaNs differ in their bits.
        mean = statistics.mean(each.value for each in news if each.step == step)
        return Metric(step, math.nan if math.isnan(mean) else mean)


def _parse_metric(tree: object) -> Metric | None:
    match tree:
        case None:
            return None
        case [int(step), float(value)]:
            return Metric(step, value)
    raise ProtocolError("a metric is malformed")
