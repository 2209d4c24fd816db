"""Sums up how a run is going, for users."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from peergrad.averaging import RoundResult
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Report
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId

Activity = Literal["joining", "training", "helping", "behind"]


@dataclass(frozen=True, kw_only=True)
class PeerStatus:
    """It says what one trainer or helper of a run is doing."""

    activity: Activity
    """`"behind"` is a peer that has paused, or is on a history that will lose."""
    step: int
    """This is the latest step that the peer has committed."""
    samples: int
    """It has taken these toward the run's next step."""
    samples_per_second: float
    is_waiting: bool = False
    """It has called the next step or has run out of data, and so depends on the others."""
    is_overdue: bool = False
    """Only a tracker tells this: it should have reported more batches by now, and has not."""


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """The others' figures are estimates, from reports that come a few times a step."""

    step: int
    """This is the peer's `global_step`, or for a tracker the run's latest committed step."""
    total_samples: int
    """These are behind all the steps that have committed. Loops that `report` do not count them."""
    lineage: str | None = None
    """This id comes from the run's first round, and checkpoints keep it. A new run has another."""
    finished: bool = False
    """The run has come to its end."""
    peers: Mapping[PeerId, PeerStatus]
    """These are the trainers and helpers, with this peer among them if it is one."""
    samples: int
    """All peers together have taken these toward the next step."""
    target_samples: int
    samples_per_second: float
    """This is the rate of the peers that are training, while they compute."""
    seconds_to_next_step: float | None
    """It runs until the target is reached, and is None while no rate is known."""
    last_round: RoundResult | None = None
    """This is `Optimizer.last_round`, or None for a tracker."""
    noise_scale: float | None = None
    """With `Adaptive`, once measured, it is the batch size at which a gradient is half noise."""
    efficiency: float | None = None
    """With `Adaptive`, a sample is worth this at the target, if it is worth 1 at the reference."""
    progress: float | None = None
    """With `Adaptive`, the run so far is worth this many steps at the reference batch size."""


def summarize(
    reports: Mapping[PeerId, Report],
    head: History,
    now: float,
    *,
    step: int,
    target: int | None = None,
    last_round: RoundResult | None = None,
) -> RunStatus:
    peers = {peer: _describe(report, head, now) for peer, report in reports.items()}
    samples = sum(each.samples for each in peers.values())
    rate = sum(each.samples_per_second for each in peers.values() if each.activity == "training")
    if target is None:
        current = (each for each in reports.values() if each.is_near(head))
        target = max((each.pace.target_samples for each in current), default=0)
    return RunStatus(
        step=step,
        total_samples=head.samples,
        lineage=head.lineage.hex() or None,
        finished=head.is_final,
        peers=peers,
        samples=samples,
        target_samples=target,
        samples_per_second=rate,
        seconds_to_next_step=max(target - samples, 0) / rate if rate and target else None,
        last_round=last_round,
    )


def _describe(report: Report, head: History, now: float) -> PeerStatus:
    status, samples = report.status, 0
    activity: Activity = "helping" if status.pace.is_helper else "training"
    if not (status.phase.is_settled or status.phase is Phase.REPORTING):
        activity = "joining"
    elif report.history == head:
        is_for_next = status.pace.toward == head.rounds + 1
        samples = report.samples_at(now) if is_for_next else status.ready_samples
    elif not (report.can_make_step_after(head) or report.history.rounds > head.rounds):
        activity = "behind"
    return PeerStatus(
        activity=activity,
        step=report.history.step,
        samples=samples,
        samples_per_second=status.pace.samples_per_second,
        is_waiting=status.phase.has_called_step or report.has_run_out(head),
    )
