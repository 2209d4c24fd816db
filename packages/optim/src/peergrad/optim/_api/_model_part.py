"""Offers a `Replica` to a trainer that computes and averages its gradients by itself."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from peergrad.optim._arguments import Optimizers, Schedule
from peergrad.optim._replica._combined import members_of
from peergrad.optim._replica._module_buffers import BufferChanges
from peergrad.optim._replica._norms import are_finite, clipping_factor, norm_of
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description, RunIdentity
from peergrad.optim._state._hyperparameters import shared_settings
from peergrad.optim._state._names import named_values
from peergrad.optim._state._portable import from_portable, to_portable
from peergrad.optim._state._state import is_state
from peergrad.optim._state._tree import copy_to_cpu, digest_of_tree, layout_of
from peergrad.utils import ProtocolError, UsageError

_NO_STRATEGY = RunIdentity("", 0, {}, [], "")


class ModelPart:
    """Holds a module with its optimizers and schedulers. Parameters are known by their index."""

    norm_of = staticmethod(norm_of)
    clipping_factor = staticmethod(clipping_factor)

    def __init__(self, module: torch.nn.Module, optimizer: Optimizers, scheduler: Schedule) -> None:
        self._replica = replica = Replica(optimizer, module, scheduler)
        if replica.is_sharded:
            raise UsageError("its module is sharded over several ranks, which is not supported")
        self.module, self.parameters = module, replica.parameters
        self.names = list(replica.weights)[: len(self.parameters)]
        self._named = named_values(module)

    def index_of(self, name: str) -> int | None:
        """Returns None unless the optimizer has a parameter of that name."""
        wanted = self._named.get(name)
        return next((i for i, each in enumerate(self.parameters) if each is wanted), None)

    def describe_training(self, index: int) -> str:
        """Two parameters that begin equal stay so, given equal gradients, if this is the same."""
        parameter = self.parameters[index]
        dtype, shape = layout_of(parameter)
        for optimizer in members_of(self._replica.optimizer) if parameter.requires_grad else ():
            for group in optimizer.param_groups:
                if any(each is parameter for each in group["params"]):
                    settings = to_portable(dict(shared_settings(group)))
                    return f"{dtype} {list(shape)} under {type(optimizer).__name__} {settings}"
        return f"{dtype} {list(shape)} and frozen"

    def without_autocast(self) -> AbstractContextManager[None]:
        return self._replica.without_autocast()

    def gradients(self) -> dict[int, torch.Tensor]:
        """They are real and dense, and where possible the parameters' own."""
        return self._replica.gradients()

    def are_finite(self, tensors: list[torch.Tensor]) -> bool:
        return bool(are_finite(tensors, self.parameters[0].device))

    def take_buffers(self) -> BufferChanges:
        """Returns what the passes since the last step have made of the buffers."""
        return self._replica.buffers.take(overlaps=False)

    def restore_buffers(self) -> None:
        self._replica.buffers.load(self._replica.buffers.agreed)

    def set_buffers(self, results: Mapping[int, Any]) -> None:
        self._replica.buffers.merge(results, is_ours=False)
        self._replica.buffers.agree_on(results)

    def read(self, index: int) -> torch.Tensor:
        return self._replica.master(index)

    def write(self, index: int, values: torch.Tensor) -> None:
        self._replica.write(index, values)

    def step(self, gradients: dict[int, torch.Tensor], factor: float, metric: float | None) -> None:
        """Steps the optimizers and the schedulers. It uses the gradients up."""
        replica = self._replica
        with replica.without_autocast():
            replica.step(gradients, factor, takes_over=True)
            replica.schedulers.step()
            if metric is not None:
                replica.schedulers.step_on_metric(metric)

    def require_unchanged(self) -> None:
        """Raises if the user has added parameters or replaced them, which no peer would get."""
        self._replica.layout.require_same()

    def digest(self) -> bytes:
        return digest_of_tree([each.detach() for each in self.parameters if each.requires_grad])

    # Between two steps, any thread may call these two, also during a pass.

    def copy_state(self) -> dict[str, Any]:
        """Returns the weights, optimizers and schedulers as the last step left them."""
        frozen = [name for name, each in self._frozen().items() if each.is_cpu]
        return self._replica.lasting(self._replica.state(), shared=frozen)

    def copy_weights(self) -> dict[str, Any]:
        """Returns the module's `state_dict()` as the last step left it, in a portable form."""
        state = self._replica.state()
        values = {name: each.detach() for name, each in state["weights"].items()} | state["extra"]
        values |= {alias: values[name] for alias, name in state["aliases"].items()}
        return dict(copy_to_cpu({name: values[name] for name in self._named}))

    @staticmethod
    def restore_weights(portable: Any) -> dict[str, Any]:
        """Turns what `copy_weights` gave into a plain `state_dict()`."""
        if not isinstance(portable, dict):
            raise ProtocolError("a peer's weights are malformed")
        return dict(from_portable(portable))

    def reusable(self) -> list[torch.Tensor | None]:
        """Returns those of the first tensors of a state that we may have already."""
        frozen = self._frozen()
        return [frozen.get(name) for name in self._replica.weights]

    def require_loadable(self, state: Any, source: str) -> None:
        if not is_state(state):
            raise ProtocolError(f"the state of {source} is malformed")
        theirs = Description.of(state, _NO_STRATEGY)
        self._replica.describe(_NO_STRATEGY).require_like(theirs, source)

    def load(self, state: Any) -> None:
        """Takes `state` over, with its tensors."""
        self._replica.require_loadable(state)
        self._replica.drop_moments()
        self._replica.load(state)

    def _frozen(self) -> dict[str, torch.Tensor]:
        return {
            name: each.detach()
            for name, each in self._replica.weights.items()
            if isinstance(each, torch.nn.Parameter) and not each.requires_grad
        }
