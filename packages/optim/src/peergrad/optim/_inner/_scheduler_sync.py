"""Keeps the scheduler and the settings equal on peers that take unequal numbers of steps.

Ours advance with our own steps, up to the end of the round. The shared ones go from the end of one
round to the next, in the same way on every peer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from peergrad.optim._replica._hyperparameters import differences
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._hyperparameters import (
    Overruled,
    Values,
    decode,
    shared_settings,
)
from peergrad.optim._state._portable import from_portable, to_portable
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import copy_to_cpu, have_same_bits


@dataclass(frozen=True)
class _SchedulePoint:
    """A point holds the settings and the scheduler at one step of the schedule."""

    values: Values
    groups: list[dict[str, Any]]
    """These are the same values, in the form that a state has for them."""
    scheduler: dict[str, Any] | None


class SchedulerSync:
    """This keeps the shared schedule, and how far our own has run ahead of it."""

    def __init__(self, replica: Replica, steps_per_round: int) -> None:
        self._replica = replica
        self._steps_per_round = steps_per_round
        self._is_held = False
        self.reset()

    def reset(self) -> None:
        """Takes ours for the shared ones."""
        self._agreed = self._capture()
        self._steps = 0
        """Ours are this many steps ahead."""
        self._proposed: Values | None = None
        """These were ours at the end of the round that is under way."""

    def add_groups(self) -> None:
        """Takes the settings of the groups that are new for their shared ones."""
        ours, agreed = self._capture(), self._agreed
        groups = agreed.groups + ours.groups[len(agreed.groups) :]
        self._agreed = _SchedulePoint(ours.values | agreed.values, groups, agreed.scheduler)

    def advance(self) -> None:
        rounds = 1 if self._proposed is None else 2
        self._advance_to(min(self._steps + 1, rounds * self._steps_per_round))

    def top_up(self) -> None:
        if self._steps > self._steps_per_round:  # The last round that we went to never came about.
            self.rewind()
        self._advance_to(self._steps_per_round)
        self._proposed = self._replica.hyperparameters.values()

    def agree_on(self, encoded: bytes | None) -> Overruled:
        """Moves the shared ones on by a round, at whose end most peers had these settings."""
        ours, proposed, agreed = self._capture(), self._proposed, decode(encoded)
        steps_since = max(self._steps - self._steps_per_round, 0)
        self.rewind()
        self._advance_to(self._steps_per_round)
        self._replica.hyperparameters.assign(agreed)
        self.reset()
        overruled = differences(proposed or {}, agreed)
        if proposed is None or overruled:
            self._advance_to(steps_since)
        else:  # The user may have changed a setting during the round.
            self._restore(ours)
            self._steps = steps_since
        return {key: pair for (_, key), pair in overruled.items()}

    @contextmanager
    def holding_agreed(self) -> Iterator[None]:
        """Call it just after `agree_on`. If the block changes them, ours go on from there."""
        ours, steps, before = self._capture(), self._steps, self._agreed
        self._restore(before)
        try:
            self._is_held = True
            yield
        finally:
            self._is_held = False
            self.reset()
            after = self._agreed
            if have_same_bits([before.groups, before.scheduler], [after.groups, after.scheduler]):
                self._restore(ours)
                self._steps = steps
            else:
                self._advance_to(steps)

    def rewind(self) -> None:
        self._restore(self._agreed)
        self._steps, self._proposed = 0, None

    def put_in(self, state: State) -> State:
        """Returns `state` with the shared ones in the place of ours."""
        if self._is_held:
            return state
        pairs = zip(state["optimizer"]["param_groups"], self._agreed.groups, strict=True)
        optimizer = state["optimizer"] | {"param_groups": [ours | agreed for ours, agreed in pairs]}
        return state | {"optimizer": optimizer, "scheduler": self._agreed.scheduler}

    def _advance_to(self, steps: int) -> None:
        while self._steps < steps:
            self._replica.schedulers.step()
            self._steps += 1

    def _capture(self) -> _SchedulePoint:
        replica = self._replica
        groups = list(map(shared_settings, replica.optimizer.param_groups))
        scheduler = replica.schedulers.state_dict()
        return _SchedulePoint(
            replica.hyperparameters.values(), *copy_to_cpu(to_portable([groups, scheduler]))
        )

    def _restore(self, point: _SchedulePoint) -> None:
        schedulers = self._replica.schedulers
        saved = from_portable(copy_to_cpu(point.scheduler), schedulers.state_dict())
        schedulers.load_state_dict(saved)
        schedulers.cover_groups()
        self._replica.hyperparameters.assign(point.values)
