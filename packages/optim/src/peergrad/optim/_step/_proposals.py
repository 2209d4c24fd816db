"""Works out what this peer asks of the ledger in each round."""

import math

from peergrad.optim._ledger._deal import LeaseReport
from peergrad.optim._ledger._ledger import Metric, Proposal
from peergrad.optim._local._local_state import LocalState
from peergrad.optim._progress._view import RunView
from peergrad.optim.strategy import SampleTrigger
from peergrad.p2p import PeerId

# A lease has room for this many times our share of a round, in case other peers drop out of it.
LEASED_SHARES = 3


class Proposals:
    """It belongs to the training thread, and keeps the user's wishes until a round has met them."""

    def __init__(self, local: LocalState, us: PeerId) -> None:
        self._local, self._us = local, us
        self._metric: Metric | None = None
        self.wants_end = False

    @property
    def must_end(self) -> bool:
        """A schedule that follows the progress can reach its end unforeseen."""
        local, total = self._local, self._local.ledger.total_steps or self._total_steps
        has_all_steps = total is not None and local.scheduler_steps >= total
        is_wanted = self.wants_end or local.ledger.is_closing
        return not local.history.is_final and (is_wanted or has_all_steps)

    @property
    def _total_steps(self) -> int | None:
        """A mistaken number must not end a run that is past it."""
        total = self._local.config.total_steps
        return total if total is not None and total >= self._local.scheduler_steps else None

    def submit_metric(self, value: float) -> None:
        self._metric = Metric(self._local.history.step, value)

    def forget(self) -> None:
        self._metric, self.wants_end = None, False

    def make(self, view: RunView, rate: float, *, needs_round: bool, is_idle: bool) -> Proposal:
        """Call it when the state is the one that the round starts from."""
        local, metric = self._local, self._metric
        has_loader = local.lease.terms is not None
        return Proposal(
            total_steps=self._total_steps,
            ends_run=self.must_end,
            needs_round=needs_round or self.must_end,
            lease=self._lease_report(view, rate, is_idle=is_idle) if has_loader else None,
            metric=metric if metric and metric.step > local.ledger.metric_step else None,
        )

    def _lease_report(self, view: RunView, rate: float, *, is_idle: bool) -> LeaseReport:
        local, trigger, terms = self._local, self._local.trigger, self._local.lease.terms
        assert terms is not None
        if isinstance(trigger, SampleTrigger):
            whole = trigger.samples
        else:
            trainers = 1 + sum(not each.pace.is_helper for each in view.compatible.values())
            whole = trigger.batches * trainers * terms.batch_size
        share = math.ceil(whole * view.part_of(rate))
        overlaps = local.config.overlap  # The next lease then comes a round later.
        return local.report_lease(
            share=share,
            samples=(min(whole, LEASED_SHARES * share) + terms.batch_size) * (1 + overlaps),
            peers=[str(each) for each in (self._us, *view.compatible)],
            is_idle=is_idle,
            overlaps=overlaps,
        )
