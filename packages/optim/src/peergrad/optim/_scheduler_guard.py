"""Notices a scheduler that the user's loop steps, as a loop in one process would.

Most calls of `step()` only add a batch, so such a schedule would run many times too fast.
"""

import gc
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from peergrad.optim._replica import Replica
from peergrad.optim._settings import Values
from peergrad.utils import UsageError


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """torch leaves this mark on an optimizer when a scheduler is built on it."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


class SchedulerGuard:
    """It covers every scheduler of the inner optimizer, whether or not the peer was given it."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._has_searched = False
        self._accepted: dict[LRScheduler, dict[str, Any]] = {}
        self._settings: Values = {}
        self._find_schedulers()

    def accept(self) -> None:
        """Call it when the peer itself may have moved the schedule."""
        if self._has_moved():
            self._record(list(self._accepted))

    def require_unmoved(self) -> None:
        """If the user has stepped a scheduler since `accept`, it undoes that and raises."""
        self._find_schedulers()
        if not self._has_moved():
            return
        for scheduler, attributes in self._accepted.items():
            vars(scheduler).update(attributes)
        self._replica.settings.assign(self._settings)
        remedy = "pass it as `scheduler=`, and " if self._replica.scheduler is None else ""
        raise UsageError(
            "scheduler.step() was called outside the Optimizer, so the schedule would follow this "
            f"peer's batches and not the run's steps; {remedy}remove that call"
        )

    def _has_moved(self) -> bool:
        return any(_epoch(vars(each)) != _epoch(saved) for each, saved in self._accepted.items())

    def _record(self, schedulers: list[LRScheduler]) -> None:
        self._accepted = {each: vars(each).copy() for each in schedulers}
        self._settings = self._replica.settings.values()

    def _find_schedulers(self) -> None:
        """An optimizer does not refer to its schedulers, so they are looked for, once."""
        optimizer, given = self._replica.optimizer, self._replica.scheduler
        if self._has_searched or not (given is not None or has_scheduler(optimizer)):
            return
        self._has_searched = True
        # The collector reports either a scheduler itself, or the dict of its attributes.
        referrers = gc.get_referrers(optimizer)
        attributes = [each for each in referrers if type(each) is dict and "last_epoch" in each]
        self._record(
            [
                each
                for each in [given, *referrers, *gc.get_referrers(*attributes)]
                if isinstance(each, LRScheduler)
                # It follows the user's evaluations, and the peers vote on the rate that it sets.
                and not isinstance(each, ReduceLROnPlateau)
            ]
        )


def _epoch(attributes: dict[str, Any]) -> object:
    return attributes.get("last_epoch")
