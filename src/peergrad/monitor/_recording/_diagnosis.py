"""Decides which state the run is in, and says why in a sentence. It does no I/O."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from peergrad.monitor._recording._inquiry import Inquiry
from peergrad.monitor._recording._peers import natural_key
from peergrad.monitor._report import RunState, StageEntry
from peergrad.optim import RunStatus
from peergrad.p2p import PeerId

# Shorter pauses, as for an evaluation or a checkpoint, are part of training.
PAUSE_SECONDS = 30.0
# A round is stuck after this many times the longest of late, but no sooner than the minimum.
ROUND_FACTOR, MIN_ROUND_SECONDS, FIRST_ROUND_SECONDS = 3, 60.0, 600.0
# The DHT lists a dead peer for up to two minutes.
LISTING_SECONDS = 150.0
MAX_NAMES = 5


@dataclass(frozen=True)
class Diagnosis:
    """It names a state. Its text may hold peers' own words, so escape it."""

    state: RunState
    text: str
    stalled_on: Sequence[PeerId] = ()
    lasted: float = 0.0
    """A stall is recognised only once it has lasted, here for so many seconds."""


class Diagnostician:
    """It must see the run every second or so, to know how long things have lasted."""

    def __init__(self, run_id: str, name_of: Callable[[PeerId], str | None]) -> None:
        self._run_id = run_id
        self._name_of = name_of
        self._seen_at: float | None = None
        self._position: tuple[str | None, int] | None = None
        self._called_at: float | None = None
        self._paused_at: float | None = None

    def of_live_run(
        self,
        status: RunStatus,
        now: float,
        *,
        min_peers: int,
        round_seconds: float | None,
        stages: Sequence[StageEntry] = (),
    ) -> Diagnosis:
        """`round_seconds` is the time of the longest recent round."""
        self._seen_at = now
        if diagnosis := _short_of_stages(status, stages) or _short_of_peers(status, min_peers):
            self._position = None  # The wait for peers is no part of a stall.
            return diagnosis
        if self._position != (position := (status.lineage, status.step)):
            self._position, self._called_at, self._paused_at = position, None, None
        if stages:
            return self._of_pipeline(status, now, stages, round_seconds)
        trainers = {p: e for p, e in status.peers.items() if e.activity in ("training", "behind")}
        overdue = [peer for peer, each in trainers.items() if each.is_overdue]
        working = [p for p, each in trainers.items() if not (each.is_overdue or each.is_waiting)]
        is_called = any(each.is_waiting for each in trainers.values())
        self._paused_at = _since(self._paused_at, now, holds=bool(overdue) and not working)
        self._called_at = _since(self._called_at, now, holds=is_called and not working)

        step = status.step + 1
        if self._paused_at is not None and (lasted := now - self._paused_at) >= PAUSE_SECONDS:
            text = f"Stalled: step {step:,} waits for a batch from {self._names(overdue)}."
            return Diagnosis(RunState.STALLED, text, overdue, lasted)
        limit = _round_limit(round_seconds)
        if self._called_at is not None and (lasted := now - self._called_at) >= limit:
            waiting = [peer for peer, each in status.peers.items() if each.is_waiting]
            text = f"Stalled: the round of step {step:,} among {self._names(waiting)} is overdue."
            return Diagnosis(RunState.STALLED, text, waiting, lasted)
        return Diagnosis(RunState.TRAINING, "Training.")

    def of_absent_run(
        self, inquiry: Inquiry, now: float, *, step: int, finished: bool
    ) -> Diagnosis:
        """The monitor hears no peer. `step` and `finished` are the last that it knows."""
        self._position = None
        if finished:
            return _finished(step)
        if not inquiry.reaches_swarm:
            return Diagnosis(
                RunState.UNKNOWN, "Unknown: the monitor can reach no peer of the swarm."
            )
        were_just_here = self._seen_at is not None and now - self._seen_at < LISTING_SECONDS
        if inquiry.silent_peers and not were_just_here:
            text = (
                f"Unknown: the monitor cannot reach the {_count(inquiry.silent_peers, 'peer')} "
                "that the swarm lists for this run. A dead peer stays listed for two minutes."
            )
            return Diagnosis(RunState.UNKNOWN, text)
        if step or self._seen_at is not None or self._run_id in inquiry.runs:
            text = f"All trainers have gone. The last step known is {step:,}."
            return Diagnosis(RunState.TRAINERS_GONE, text)
        text = "Not begun: no peer has joined this run."
        if others := other_runs(self._run_id, inquiry):
            listed = _list([repr(each) for each in others])
            text += f" If its id is mistyped, note that the swarm has {listed}."
        return Diagnosis(RunState.NOT_BEGUN, text)

    def _of_pipeline(
        self,
        status: RunStatus,
        now: float,
        stages: Sequence[StageEntry],
        round_seconds: float | None,
    ) -> Diagnosis:
        """A pipeline is always in a round, and any one of its stages can hold that up."""
        paused, step = [each for each in stages if each.is_paused], status.step + 1
        self._paused_at = _since(self._paused_at, now, holds=bool(paused))
        self._called_at = now if self._called_at is None else self._called_at
        if self._paused_at is not None and (lasted := now - self._paused_at) >= PAUSE_SECONDS:
            peers = [PeerId.parse(peer) for each in paused for peer in each.replicas]
            text = f"Stalled: step {step:,} waits for {self._names(peers)}, of {_stages(paused)}."
            return Diagnosis(RunState.STALLED, text, peers, lasted)
        if (lasted := now - self._called_at) >= _round_limit(round_seconds):
            text = f"Stalled: the round of step {step:,} is overdue."
            return Diagnosis(RunState.STALLED, text, list(status.peers), lasted)
        return Diagnosis(RunState.TRAINING, "Training.")

    def _names(self, peers: Sequence[PeerId]) -> str:
        names = (self._name_of(peer) or str(peer)[-6:] for peer in peers)
        return _list(sorted(names, key=natural_key))


def other_runs(run_id: str, inquiry: Inquiry) -> list[str]:
    """Returns the swarm's other runs, those most like `run_id` first."""
    others = [each for each in inquiry.runs if each != run_id]
    return difflib.get_close_matches(run_id, others, n=len(others) or 1, cutoff=0)


def _round_limit(round_seconds: float | None) -> float:
    if round_seconds is None:
        return FIRST_ROUND_SECONDS
    return max(ROUND_FACTOR * round_seconds, MIN_ROUND_SECONDS)


def _short_of_stages(status: RunStatus, stages: Sequence[StageEntry]) -> Diagnosis | None:
    if status.finished or not (vacant := [each for each in stages if each.is_vacant]):
        return None
    text = (
        f"Waiting for peers: {_stages(vacant)} {'has' if len(vacant) == 1 else 'have'} no replica."
    )
    return Diagnosis(RunState.WAITING_FOR_PEERS, text)


def _stages(stages: Sequence[StageEntry]) -> str:
    return _list([f"stage {each.index}" for each in stages])


def _short_of_peers(status: RunStatus, min_peers: int) -> Diagnosis | None:
    """Returns None if the run has the peers for another step, and is to take one."""
    activities = [each.activity for each in status.peers.values()]
    joining, helping = activities.count("joining"), activities.count("helping")
    present = len(activities) - joining
    if status.finished:
        return _finished(status.step)
    if not present:
        text = f"Waiting for peers: none holds the run's state, and {joining} would join it."
    elif present == helping and not joining:
        text = f"All trainers have gone. A helper holds step {status.step:,}."
        return Diagnosis(RunState.TRAINERS_GONE, text)
    elif present < min_peers or present == helping:
        needed = f"min_peers is {min_peers}" if present < min_peers else "none is a trainer"
        text = f"Waiting for peers: the run has {present}, and {needed}."
        text += f" {joining} more would join it." if joining else ""
    else:
        return None
    return Diagnosis(RunState.WAITING_FOR_PEERS, text)


def _finished(step: int) -> Diagnosis:
    return Diagnosis(RunState.FINISHED, f"Finished at step {step:,}.")


def _since(earlier: float | None, now: float, *, holds: bool) -> float | None:
    if not holds:
        return None
    return now if earlier is None else earlier


def _count(number: int, noun: str) -> str:
    return noun if number == 1 else f"{number} {noun}s"


def _list(names: Sequence[str]) -> str:
    if len(names) > MAX_NAMES:
        names = [*names[: MAX_NAMES - 1], f"{len(names) - MAX_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
