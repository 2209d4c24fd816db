"""This peer's copy of what is trained: the weights, the inner optimizer and its scheduler."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from peergrad.optim._state import MACHINE_OPTIONS, State, difference, settings_digest
from peergrad.optim._tree import from_portable, to_portable
from peergrad.utils import MismatchError, UsageError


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
        for name, weight in self._weights()[0].items():
            if fault := _fault_of(weight):
                raise UsageError(f"{name} {fault}")

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights()[0].values())

    def step(self) -> None:
        self.optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()

    def settings_digest(self) -> bytes:
        groups = [group | {"params": None} for group in self.optimizer.param_groups]
        return settings_digest(to_portable(groups))

    def state(self) -> State:
        """It shares its tensors with the model and the optimizer."""
        weights, aliases = self._weights()
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        kinds = {
            "the optimizer": type(self.optimizer).__name__,
            "the scheduler": self._scheduler and type(self._scheduler).__name__,
            "the size of each parameter group": sizes,
        }
        state = {"kinds": kinds, "weights": weights, "aliases": aliases, **self._own_states()}
        return dict(to_portable(state))

    def check_fits(self, state: State, source: str) -> None:
        """Raises `MismatchError` unless `load` can take `state`, which came from `source`."""
        if found := difference(self.state(), state):
            raise MismatchError(f"this peer differs from {source}: {found}")
        self._with_local_values(state)

    @torch.no_grad()
    def load(self, state: State, trainable: Sequence[bool] | None) -> None:
        """Takes `state` over, with its tensors."""
        own = self._with_local_values(state)
        groups = own["optimizer"]["param_groups"]
        for new, old in zip(groups, self.optimizer.param_groups, strict=True):
            new.update({key: old[key] for key in MACHINE_OPTIONS if key in old})
        self.optimizer.load_state_dict(own["optimizer"])
        for index, parameter in enumerate(self.parameters):
            for key, saved in own["optimizer"]["state"].get(index, {}).items():
                self._keep_exactly(parameter, key, saved)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(own["scheduler"])
        for ours, theirs in zip(
            self._weights()[0].values(), state["weights"].values(), strict=True
        ):
            ours.copy_(theirs)
        for parameter, is_trainable in zip(self.parameters, trainable or (), strict=False):
            parameter.requires_grad_(is_trainable and parameter.is_floating_point())

    def _keep_exactly(self, parameter: torch.Tensor, key: str, saved: object) -> None:
        """torch casts loaded state to the parameter's dtype, which would set us apart.

        It also keeps the state's memory layout, which fused kernels take to be the parameter's.
        """
        loaded = self.optimizer.state[parameter].get(key)
        if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
            like = parameter if saved.shape == parameter.shape else loaded
            if (loaded.dtype, loaded.stride()) != (saved.dtype, like.stride()):
                exact = torch.empty_like(like, dtype=saved.dtype, device=loaded.device)
                self.optimizer.state[parameter][key] = exact.copy_(saved)

    def _own_states(self) -> dict[str, Any]:
        scheduler = None if self._scheduler is None else self._scheduler.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "scheduler": scheduler}

    def _with_local_values(self, state: State) -> dict[str, Any]:
        return {key: from_portable(state[key], ours) for key, ours in self._own_states().items()}

    def _weights(self) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """The optimizer's parameters and then the rest of the model; and tied weights' names."""
        in_model = self._model.state_dict(keep_vars=True) if self._model is not None else {}
        tensors = {name: each for name, each in in_model.items() if isinstance(each, torch.Tensor)}
        names: dict[torch.Tensor, str] = {}
        for name, tensor in tensors.items():
            names.setdefault(tensor, name)
        ordered = dict.fromkeys([*self.parameters, *names])
        return (
            {names.get(each, f"parameter {index}"): each for index, each in enumerate(ordered)},
            {name: names[each] for name, each in tensors.items() if names[each] != name},
        )


def _fault_of(weight: torch.Tensor) -> str | None:
    if weight.is_meta or torch.nn.parameter.is_lazy(weight):
        return "has no values yet; initialise the model first"
    if weight.requires_grad and not weight.is_floating_point():
        return f"is {weight.dtype}; only real floats can be trained"
    if weight.layout != torch.strided:
        return "is sparse; make it dense, or a buffer with persistent=False"
    dimensions = zip(weight.stride(), weight.shape, strict=True)
    if weight.numel() and any(stride == 0 and size > 1 for stride, size in dimensions):
        return "is expanded, so it cannot be loaded; clone it, or give it persistent=False"
    return None


def _check_arguments(optimizer: object, model: object, scheduler: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or hasattr(optimizer, "global_step"):
        raise UsageError(
            "the first argument must be a torch optimizer, such as "
            f"torch.optim.AdamW(model.parameters()), not {type(optimizer).__name__}"
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is inspect.Parameter.empty
    if needs_closure or isinstance(optimizer, torch.optim.SparseAdam):
        raise UsageError(f"{type(optimizer).__name__} cannot step from dense gradients alone")
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if scheduler is None:
        return
    if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
        raise UsageError("scheduler must be a torch LRScheduler, built on the inner optimizer")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError("ReduceLROnPlateau needs a metric at each step, so it cannot be shared")
