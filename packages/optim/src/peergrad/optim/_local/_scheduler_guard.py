"""Notices a schedule that the user's loop advances by batches, as a loop in one process would.

Most calls of `step()` only add a batch, so such a schedule would run many times too fast.
"""

import gc
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from peergrad.optim._replica._combined import members_of
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._hyperparameters import Values
from peergrad.utils import UsageError

# A rate may be set by hand at any time. Setting it again within one step wastes the earlier value.
MAX_WASTED_RATES = 5


class SchedulerGuard:
    """It covers every scheduler of the inner optimizer, whether or not the peer was given it."""

    def __init__(self, replica: Replica, *, per_batch: bool) -> None:
        """With `per_batch`, each batch is a step of the inner optimizer, and uses its rate."""
        self._replica = replica
        self._per_batch = per_batch
        self._has_searched = False
        self._record(list(replica.schedulers))
        self._rates = self._read_rates()
        self._step_of_last_rate = self._step_of_last_waste = -1
        self._wasted_rates = 0

    def accept(self) -> None:
        """Call it when the peer itself may have moved the schedule."""
        self._rates = self._read_rates()
        if self._moved():
            self._record(list(self._accepted))

    def check(self, wrapper: torch.optim.Optimizer, global_step: int) -> None:
        """Raises if the user has moved the schedule since `accept`. A scheduler is put back."""
        if hasattr(wrapper.step, "_wrapped_by_lr_sched"):  # torch's schedulers leave this mark.
            raise UsageError(
                "a scheduler on this Optimizer would follow our own batches, which differ between "
                "peers; build it on the inner optimizer, and pass it as `scheduler=`"
            )
        if moved := self._moved():
            is_ours = set(moved) <= set(self._replica.schedulers)
            for scheduler, attributes in self._accepted.items():
                vars(scheduler).update(attributes)
            self._replica.hyperparameters.assign(self._settings)
            remedy = "build it on the inner optimizer, pass it as `scheduler=`, and "
            if any(isinstance(each, ReduceLROnPlateau) for each in moved):
                remedy, is_ours = "pass the metric to opt.submit_metric() instead, and ", False
            raise UsageError(
                "scheduler.step() was called outside the Optimizer, or its state was loaded, so "
                "the schedule would not follow the run's steps; "
                f"{'' if is_ours else remedy}remove that call"
            )
        if not self._has_searched and any("initial_lr" in each for each in wrapper.param_groups):
            self._has_searched = True
            inner = members_of(self._replica.optimizer)
            self._record([*self._accepted, *_schedulers_of([*inner, wrapper])])
            for each in inner:
                self._require_no_stuck_warm_up(each)
        if not self._per_batch and self._read_rates() != self._rates:
            self._note_new_rate(global_step)

    def _require_no_stuck_warm_up(self, optimizer: torch.optim.Optimizer) -> None:
        """A scheduler that nobody steps would hold the rate at its first value, which may be 0."""
        groups = optimizer.param_groups
        rates = [group.get("lr") for group in groups]
        is_held = any(vars(each).get("_last_lr") == rates for each in self._accepted)
        is_initial = rates == [group.get("initial_lr") for group in groups]
        is_stepped = any(each.optimizer is optimizer for each in self._replica.schedulers)
        if not is_stepped and is_held and not is_initial:
            raise UsageError(
                "a scheduler has set the learning rate, and nothing would ever advance it; build "
                "it on the inner optimizer, and pass it as `scheduler=`"
            )

    def _note_new_rate(self, step: int) -> None:
        if step == self._step_of_last_rate:
            is_a_habit = step <= self._step_of_last_waste + 1
            self._wasted_rates = self._wasted_rates + 1 if is_a_habit else 1
            self._step_of_last_waste = step
        self._step_of_last_rate = step
        if self._wasted_rates >= MAX_WASTED_RATES:
            self._wasted_rates = 0
            raise UsageError(
                "the learning rate changes from batch to batch, but most batches take no step, so "
                "its schedule runs too fast; work it out from opt.global_step, or pass `scheduler=`"
            )

    def _read_rates(self) -> list[float]:
        """A tensor is left out, since reading it would wait for its device."""
        rates = (group.get("lr") for group in self._replica.optimizer.param_groups)
        return [each for each in rates if isinstance(each, float)]

    def _moved(self) -> list[LRScheduler]:
        return [
            scheduler
            for scheduler, saved in self._accepted.items()
            if vars(scheduler).get("last_epoch") != saved.get("last_epoch")
        ]

    def _record(self, schedulers: list[LRScheduler]) -> None:
        self._accepted: dict[LRScheduler, dict[str, Any]] = {s: vars(s).copy() for s in schedulers}
        self._settings: Values = self._replica.hyperparameters.values()


def _schedulers_of(optimizers: list[Any]) -> list[LRScheduler]:
    """An optimizer does not refer to its schedulers, nor to a framework's wrapper around it."""
    owners = _owners_of(optimizers)
    owners += _owners_of([each for each in owners if isinstance(each, torch.optim.Optimizer)])
    # `ReduceLROnPlateau` follows the user's evaluations, and peers vote on the rate that it sets.
    return [
        each
        for each in owners
        if isinstance(each, LRScheduler) and not isinstance(each, ReduceLROnPlateau)
    ]


def _owners_of(things: list[Any]) -> list[Any]:
    """The collector reports either an owner itself, or the dict of its attributes."""
    referrers = gc.get_referrers(*things) if things else []
    attributes = [each for each in referrers if type(each) is dict]
    return referrers + (gc.get_referrers(*attributes) if attributes else [])
