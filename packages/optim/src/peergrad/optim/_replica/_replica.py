"""Holds this rank's copy of what is trained: the weights, the inner optimizer and its scheduler."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from peergrad.optim._arguments import require_training_objects, require_weight
from peergrad.optim._replica._hyperparameters import Hyperparameters
from peergrad.optim._replica._masters import MasterWeights
from peergrad.optim._replica._module_buffers import ModuleBuffers
from peergrad.optim._replica._norms import PreconditionedNorms
from peergrad.optim._replica._outside_parameters import OutsideParameters
from peergrad.optim._state._hyperparameters import MACHINE_OPTIONS
from peergrad.optim._state._names import named_tensors
from peergrad.optim._state._shards import assign, gather, is_sharded, spread_like
from peergrad.optim._state._state import State, outline
from peergrad.optim._state._tree import at_least_float32, copy_to_cpu, from_portable
from peergrad.utils import UsageError, map_leaves


class Replica:
    """A replica holds the user's model, optimizer and scheduler, and steps and loads them."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module | None = None,
        scheduler: LRScheduler | None = None,
        *,
        offload: bool = False,
    ) -> None:
        require_training_objects(optimizer, model, scheduler)
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.parameters = _parameters_of(optimizer)
        self.weights, self._aliases = _name_weights(self.parameters, model)
        """The optimizer's parameters come first, and then the rest of the model."""
        for name, weight in self.weights.items():
            require_weight(name, weight)
        self.is_sharded = any(map(is_sharded, self.weights.values()))
        if offload and self.is_sharded:
            raise UsageError("offload=True cannot be used with FSDP2, which has its own policy")
        others = list(self.weights.items())[len(self.parameters) :]
        self.outside_parameters = OutsideParameters(
            {name: each for name, each in others if isinstance(each, torch.nn.Parameter)}
        )
        self.buffers = ModuleBuffers(
            model, {name: each for name, each in others if not isinstance(each, torch.nn.Parameter)}
        )
        self.hyperparameters = Hyperparameters(optimizer)
        self.norms = PreconditionedNorms(optimizer, self.parameters)
        self._masters = MasterWeights(optimizer, self.parameters, offload=offload)

    @property
    def trainable(self) -> bytes:
        """It has a byte for each parameter."""
        return bytes(parameter.requires_grad for parameter in self.parameters)

    def gradients(self) -> dict[int, torch.Tensor]:
        """Returns them by index, and dense. A frozen parameter may still hold one from before."""
        return {
            index: parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
            for index, parameter in enumerate(self.parameters)
            if parameter.grad is not None and parameter.requires_grad
        }

    def train_only(self, trainable: bytes) -> None:
        for parameter, is_trainable in zip(self.parameters, trainable, strict=True):
            parameter.requires_grad_(bool(is_trainable) and parameter.is_floating_point())

    def require_same_parameters(self) -> None:
        if list(map(id, _parameters_of(self.optimizer))) != list(map(id, self.parameters)):
            raise UsageError("the inner optimizer's parameters cannot change once it is in a run")

    def step(self, gradients: Mapping[int, torch.Tensor], factor: float = 1.0) -> None:
        """Steps these parameters with `factor` times these gradients.

        A parameter's own gradient is scaled in place. Any other is left unchanged.
        """
        self.norms.forget_scales()
        with self._masters.in_optimizer(gradients) as masters:
            own_grads = [master.grad for master in masters]
            try:
                for index, master in enumerate(masters):
                    master.grad = _as_gradient_of(master, gradients.get(index), factor)
                self.optimizer.step()
            finally:
                for master, grad in zip(masters, own_grads, strict=True):
                    master.grad = grad
        self._masters.write_back(gradients)

    def step_scheduler(self) -> None:
        scheduler = self.scheduler
        # `OneCycleLR` raises past its end, where overlap or a replay may take a peer.
        is_over = (
            isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps
        )
        if scheduler is not None and not is_over:
            # It warns if it is the first to step, as it is on a peer that has had no batch yet.
            vars(self.optimizer)["_opt_called"] = True
            scheduler.step()

    def precision_of(self, index: int) -> torch.dtype:
        """Returns the dtype in which a parameter is stepped."""
        return self._masters.of(index).dtype

    def read(self, index: int, *, rounded: bool = False) -> torch.Tensor:
        """Returns a whole copy on the CPU, in float32 or wider. `rounded` ignores its master."""
        weight = gather(self.parameters[index] if rounded else self._masters.of(index)).detach()
        dtype = at_least_float32(weight.dtype)
        return torch.empty(weight.shape, dtype=dtype, device="cpu").copy_(weight)

    def write(self, index: int, whole: torch.Tensor) -> None:
        master = self._masters.of(index)
        assign(master, whole.to(master.dtype))
        self._masters.write_back([index])

    def state(self) -> State:
        """It holds the very tensors of the model and the optimizer, and their local values."""
        kinds = {
            "optimizer": type(self.optimizer).__name__,
            "scheduler": self.scheduler and type(self.scheduler).__name__,
            "group_sizes": [len(group["params"]) for group in self.optimizer.param_groups],
        }
        if self._masters.add_precision:
            kinds["master_dtype"] = "float32"
        return {
            "kinds": kinds,
            "weights": self.weights | self.buffers.agreed,
            "aliases": self._aliases,
            "masters": self._masters.state(),
            **self._own_states(),
            "strategy": {},
        }

    def lasting(self, state: State) -> State:
        """Returns a copy that later steps leave alone. It shares the frozen weights, often most."""
        constant = {id(each) for each in self.weights.values() if not each.requires_grad}
        constant |= set(map(id, self.buffers.agreed.values()))

        def keep(leaf: Any) -> Any:
            return gather(leaf) if is_sharded(leaf) or id(leaf) in constant else copy_to_cpu(leaf)

        return outline(map_leaves(state, keep))

    def require_loadable(self, state: State) -> None:
        self._with_local_values(state)

    def load(self, state: State, *, keep_moments: bool = False) -> None:
        """Takes `state` over, with its tensors."""
        own, agreed = self._with_local_values(state), self.buffers.agreed
        values = dict(zip(self.weights, state["weights"].values(), strict=True))
        for name, weight in self.weights.items():
            if name not in agreed:
                assign(weight, values[name])
        self.buffers.load(values)
        self.outside_parameters.accept()
        self.norms.forget_scales()
        if keep_moments:
            own["optimizer"]["state"] = self.optimizer.state_dict()["state"]
        self._load_optimizer(own["optimizer"])
        self._masters.load(state["masters"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(own["scheduler"])
        self.hyperparameters.forget_changes()

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        for new, old in zip(saved["param_groups"], self.optimizer.param_groups, strict=True):
            new.update({key: old[key] for key in MACHINE_OPTIONS if key in old})
        indices = [index for index in range(len(self.parameters)) if saved["state"].get(index)]
        with self._masters.in_optimizer(indices) as masters:
            for index in indices:
                moments = saved["state"][index]
                for key, value in _tensors_of(moments):
                    moments[key] = spread_like(masters[index], value)
            _load_in_place(self.optimizer, saved)
            for index in indices:
                loaded = self.optimizer.state[masters[index]]
                for key, value in _tensors_of(saved["state"][index]):
                    loaded[key] = _exactly(value, loaded[key], masters[index])

    def _own_states(self) -> dict[str, Any]:
        optimizer = self.optimizer.state_dict()
        # In one order on all peers, so that any of them can serve a part of one snapshot.
        optimizer["state"] = dict(sorted(optimizer["state"].items(), key=lambda at: repr(at[0])))
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {"optimizer": optimizer, "scheduler": scheduler}

    def _with_local_values(self, state: State) -> dict[str, Any]:
        return {key: from_portable(state[key], ours) for key, ours in self._own_states().items()}


def _load_in_place(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch would replace the groups, and settings that are tensors, which the user may hold."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(saved)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        for key, value in _tensors_of(group):
            if not value.dim() and isinstance(loaded.get(key), torch.Tensor | float):
                loaded[key] = value.fill_(float(loaded[key]))
        group.clear()
        group.update(loaded)
    optimizer.param_groups = groups


def _as_gradient_of(
    master: torch.Tensor, gradient: torch.Tensor | None, factor: float
) -> torch.Tensor | None:
    if gradient is None:
        return None
    if gradient is master.grad:
        return gradient if factor == 1 else gradient.mul_(factor)
    if factor != 1:
        gradient = gradient.to(at_least_float32(gradient.dtype)) * factor
    return assign(torch.empty_like(master), gradient)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _name_weights(
    parameters: Iterable[torch.Tensor], model: torch.nn.Module | None
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Returns each weight under its first name, and that name for each alias of a tied one."""
    tensors = named_tensors(model)
    names: dict[torch.Tensor, str] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, name)
    ordered = dict.fromkeys([*parameters, *names])
    return (
        {names.get(each, f"parameter {index}"): each for index, each in enumerate(ordered)},
        {name: names[each] for name, each in tensors.items() if names[each] != name},
    )


def _tensors_of(values: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [(key, value) for key, value in values.items() if isinstance(value, torch.Tensor)]


def _exactly(saved: torch.Tensor, loaded: Any, parameter: torch.Tensor) -> Any:
    """torch casts loaded state to the parameter's dtype, which would set us apart.

    It also keeps the state's memory layout, which fused kernels take to be the parameter's.
    """
    if not isinstance(loaded, torch.Tensor):
        return loaded
    like = parameter if saved.shape == parameter.shape else loaded
    if (loaded.dtype, loaded.stride()) == (saved.dtype, like.stride()):
        return loaded
    return torch.empty_like(like, dtype=saved.dtype, device=loaded.device).copy_(saved)
