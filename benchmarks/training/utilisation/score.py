"""Turns the logs of one run into its figures, by one rule for all systems."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.training.utilisation.job import BATCH_SECONDS, BATCH_SIZE, Log


@dataclass(frozen=True, kw_only=True)
class Life:
    """Describes one peer's part in a run."""

    log: Log
    called_at: float | None
    """When it was told to join, if it is a replacement."""
    until: float
    """When it was killed, or the timed part ended."""
    survived: bool


@dataclass(frozen=True, kw_only=True)
class Score:
    """Holds the figures and the checks of one run."""

    utilisation: float
    batches: int
    counted_batches: int
    steps: int
    join_seconds: list[float]
    """For each replacement that got there, from its call to its first step()."""
    weights_are_equal: bool
    samples_add_up: bool
    """Whether the system's own count is that of the batches found in the weights."""


def score(lives: Sequence[Life]) -> Score:
    survivors = [life.log for life in lives if life.survived]
    # The winning history is that of the survivor whose weights hold the most batches.
    last_states = [log.states[-1] for log in survivors if log.states]
    winner = max(last_states, key=lambda state: len(state.batch_ids), default=None)
    counted = set(winner.batch_ids if winner else ())
    if not counted <= {batch.id for life in lives for batch in life.log.batches}:
        raise RuntimeError("the weights show batches that nobody computed")

    started = [life for life in lives if life.log.batches]
    # A peer's time begins with its first step(), so its first batch is outside it.
    seconds = sum(max(life.until - life.log.batches[0].ended_at, 0) for life in started)
    batches = [
        batch for life in started for batch in life.log.batches[1:] if batch.ended_at <= life.until
    ]
    counted_batches = sum(batch.id in counted for batch in batches)
    return Score(
        # A batch is worth its nominal time. One that wakes late has been held up by the system.
        utilisation=counted_batches * BATCH_SECONDS / seconds,
        batches=len(batches),
        counted_batches=counted_batches,
        steps=max((batch.step for batch in batches), default=0),
        join_seconds=[
            life.log.batches[0].ended_at - life.called_at
            for life in started
            if life.called_at is not None
        ],
        weights_are_equal=_agree_at_last_common_step(survivors),
        samples_add_up=bool(last_states)
        and all(state.samples == BATCH_SIZE * len(state.batch_ids) for state in last_states),
    )


def _agree_at_last_common_step(logs: Sequence[Log]) -> bool:
    digests = [{state.step: state.digest for state in log.states if state.digest} for log in logs]
    common_steps = set.intersection(*(set(each) for each in digests))
    return bool(common_steps) and len({each[max(common_steps)] for each in digests}) == 1
