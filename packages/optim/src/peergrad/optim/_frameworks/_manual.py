"""Turns the steps that a Lightning module takes by hand, one for each optimizer, into a peer's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from peergrad.utils import UsageError


class ManualSteps:
    """The peer steps when the last of the optimizers does, and advances the schedulers itself."""

    def __init__(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[LRScheduler],
        step_peer: Callable[[], object],
    ) -> None:
        self._optimizers = optimizers
        self._step_peer = step_peer
        self._schedulers = list(map(_FollowedScheduler, schedulers))
        self._steps = 0
        self._is_counted = False
        self._waiting: list[torch.optim.Optimizer] = []
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        """These are those of the optimizers that wait, out of the reach of their `zero_grad`."""

    def schedulers(self) -> Any:
        """It stands for the module's `lr_schedulers`."""
        return self._schedulers if self._schedulers[1:] else next(iter(self._schedulers), None)

    def step(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any]) -> Any:
        """It stands for the Lightning strategy's `optimizer_step`."""
        with torch.enable_grad():
            loss = closure()
        if optimizer in self._waiting:
            self.require_none_waiting()
        if not self._waiting and any(each.calls != self._steps for each in self._schedulers):
            raise UsageError(
                "the scheduler must follow the swarm's steps, since each peer has its own epochs; "
                "step each of self.lr_schedulers() once after each step of the optimizers"
            )
        self._waiting.append(optimizer)
        if len(self._waiting) < len(self._optimizers):
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                self._gradients[parameter], parameter.grad = parameter.grad, None
            return loss
        gradients, self._gradients, self._waiting = self._gradients, {}, []
        self._steps += 1
        self._is_counted = False
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        self._step_peer()
        for parameter in gradients:
            parameter.grad = None
        return loss

    def note_batch(self) -> None:
        self._is_counted = False

    def note_backward(self) -> bool:
        """Returns whether the batch has yet to be counted for the next step."""
        self.require_none_waiting()
        was_counted, self._is_counted = self._is_counted, True
        return not was_counted

    def require_none_waiting(self) -> None:
        """Call it at the end of a batch."""
        if self._waiting:
            raise UsageError(
                "a peer steps all its optimizers together, so step each of them once after a "
                "backward pass; for optimizers that take turns, as a GAN's do, return a peergrad "
                "Optimizer for each from configure_optimizers(), and use no PeerCallback"
            )


class _FollowedScheduler:
    """The module gets this in the place of a scheduler. Its `step` only counts the calls."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        self.calls = 0

    def step(self) -> None:
        self.calls += 1

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_scheduler"), name)
