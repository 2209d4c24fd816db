"""This peer's copy of what is trained: the weights, the inner optimizer and its scheduler."""

import inspect
from typing import Any, TypeAlias

import torch
import xxhash
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from peergrad.optim._tree import (
    bytes_of,
    copy_to_cpu,
    describe,
    from_portable,
    split_tensors,
    to_portable,
)
from peergrad.utils import MismatchError, UsageError, serialize

State: TypeAlias = dict[str, Any]
"""Tensors and plain data, under `weights`, `optimizer`, `scheduler` and `kinds`."""

# They choose a kernel for this machine, and say nothing about the training.
_MACHINE_OPTIONS = ("foreach", "fused", "capturable")
_MEMBER_KEYS = ("params", "param_names")


class Replica:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module | None,
        scheduler: LRScheduler | None,
    ) -> None:
        _check_arguments(optimizer, model, scheduler)
        self.optimizer = optimizer
        self._model = model
        self._scheduler = scheduler
        for name, weight in self._weights().items():
            if weight.is_meta or torch.nn.parameter.is_lazy(weight):
                raise UsageError(f"{name} has no values yet; initialise the model first")
            if weight.requires_grad and not weight.is_floating_point():
                raise UsageError(f"{name} is {weight.dtype}; only real floats can be trained")

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights().values())

    def step(self) -> None:
        self.optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()

    def state(self) -> State:
        """It shares its tensors with the model and the optimizer."""
        state: State = to_portable(
            {
                "kinds": self._kinds(),
                "weights": self._weights(),
                "optimizer": self.optimizer.state_dict(),
                "scheduler": self._state_of_scheduler(),
            }
        )
        return state

    def check_fits(self, state: State, source: str) -> None:
        """Raises `MismatchError` unless `state`, from `source`, is of the same kind as ours."""
        if difference := self._difference_from(state):
            raise MismatchError(f"this peer differs from {source}: {difference}")

    def load(self, state: State) -> None:
        """Takes `state` over, with its tensors. It must have passed `check_fits`."""
        optimizer = from_portable(state["optimizer"], self.optimizer.state_dict())
        scheduler = from_portable(state["scheduler"], self._state_of_scheduler())
        for new, old in zip(optimizer["param_groups"], self.optimizer.param_groups, strict=True):
            new.update({key: old[key] for key in _MACHINE_OPTIONS if key in old})
        self.optimizer.load_state_dict(optimizer)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(scheduler)
        with torch.no_grad():
            for ours, theirs in zip(
                self._weights().values(), state["weights"].values(), strict=True
            ):
                ours.copy_(theirs)

    def digest(self) -> bytes:
        """Of all that decides the next step. Names and machine options do not."""
        state = self.state()
        parts = [state["kinds"], list(state["weights"].values()), state["optimizer"]["state"]]
        return _digest([*parts, state["scheduler"], self.settings_digest()])

    def settings_digest(self) -> bytes:
        """Of the learning rate and the like, which the user may change at any time."""
        left_out = _MACHINE_OPTIONS + _MEMBER_KEYS
        groups = self.optimizer.param_groups
        return _digest(
            to_portable(
                [[(key, g[key]) for key in sorted(g) if key not in left_out] for g in groups]
            )
        )

    def _weights(self) -> dict[str, torch.Tensor]:
        """The optimizer's parameters in its order, and then the rest of the model's state."""
        in_model = self._model.state_dict(keep_vars=True) if self._model is not None else {}
        names = {each: name for name, each in in_model.items() if isinstance(each, torch.Tensor)}
        ordered = dict.fromkeys([*self.parameters, *names])
        return {names.get(each, f"parameter {i}"): each for i, each in enumerate(ordered)}

    def _state_of_scheduler(self) -> dict[str, Any] | None:
        return None if self._scheduler is None else self._scheduler.state_dict()

    def _kinds(self) -> dict[str, Any]:
        return {
            "the optimizer": type(self.optimizer).__name__,
            "the scheduler": self._scheduler and type(self._scheduler).__name__,
            "the size of each parameter group": [
                len(group["params"]) for group in self.optimizer.param_groups
            ],
        }

    def _difference_from(self, state: State) -> str | None:
        ours, theirs = self._weights(), state["weights"]
        for (name, weight), other in zip(ours.items(), theirs.values(), strict=False):
            if describe(weight) != describe(other):
                return f"{name} is {_show(weight)}, not {_show(other)}"
        for name, kind in self._kinds().items():
            if kind != state["kinds"].get(name):
                return f"{name} is {kind}, not {state['kinds'].get(name)}"
        if len(ours) != len(theirs):
            return (
                f"it has {len(ours)} weights and buffers, not {len(theirs)}; is `model` the same?"
            )
        return None


def is_state(state: object) -> bool:
    match state:
        case {
            "kinds": dict(),
            "weights": dict(weights),
            "optimizer": {"state": dict(), "param_groups": list(groups)},
            "scheduler": dict() | None,
        }:
            return all(isinstance(each, torch.Tensor) for each in weights.values()) and all(
                isinstance(group, dict) and "params" in group for group in groups
            )
    return False


def _digest(tree: Any) -> bytes:
    skeleton, tensors = split_tensors(tree)
    digest = xxhash.xxh3_128(serialize(skeleton))
    for tensor in tensors:
        digest.update(bytes_of(copy_to_cpu(tensor)))
    return digest.digest()


def _show(tensor: torch.Tensor) -> str:
    dtype, shape = describe(tensor)
    return f"{dtype} {list(shape)}"


def _check_arguments(optimizer: object, model: object, scheduler: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(
            "the first argument must be a torch optimizer, such as "
            f"torch.optim.AdamW(model.parameters()), not {optimizer!r:.80}"
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise UsageError(
            f"{type(optimizer).__name__} evaluates the loss itself, so it cannot be shared"
        )
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if scheduler is None:
        return
    if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
        raise UsageError("scheduler must be a torch LRScheduler, built on the inner optimizer")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError("ReduceLROnPlateau needs a metric at each step, so it cannot be shared")
