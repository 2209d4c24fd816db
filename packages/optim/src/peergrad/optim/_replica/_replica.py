"""Holds this rank's copy of what is trained: the weights, the inner optimizer and its scheduler."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from peergrad.averaging import Device, copy_across, is_out_of_memory, move
from peergrad.optim._arguments import (
    Optimizers,
    Schedule,
    SharedObjects,
    require_model,
    require_optimizers,
    require_own_parameters,
    require_schedulers,
    require_weight,
)
from peergrad.optim._replica._backup import StepBackup
from peergrad.optim._replica._combined import CombinedOptimizer, members_of, name_of
from peergrad.optim._replica._groups import Groups, ParameterGroups
from peergrad.optim._replica._hyperparameters import Hyperparameters
from peergrad.optim._replica._masters import MasterWeights
from peergrad.optim._replica._module_buffers import ModuleBuffers
from peergrad.optim._replica._module_state import ModelLayout
from peergrad.optim._replica._norms import PreconditionedNorms
from peergrad.optim._replica._optimizer_state import OptimizerState
from peergrad.optim._replica._schedulers import Schedulers
from peergrad.optim._replica._user_state import UserState
from peergrad.optim._state._description import Description, RunIdentity
from peergrad.optim._state._names import is_extra_state, named_values
from peergrad.optim._state._portable import from_portable, is_wrapper, to_portable
from peergrad.optim._state._shards import assign, copy_to_first, is_sharded, local_part, spread_like
from peergrad.optim._state._state import State, outline
from peergrad.optim._state._tree import as_real, at_least_float32, copy_to_cpu, layout_of
from peergrad.utils import UsageError

# With an optimizer's few for each, their state stays within what a transfer or a file can hold.
MAX_WEIGHTS = 100_000


class Replica:
    """A replica holds the user's model, optimizer and scheduler, and steps and loads them.

    The gradients and values that pass through it are real. A complex one is a pair of reals.
    """

    def __init__(
        self,
        optimizers: Optimizers,
        model: torch.nn.Module | None = None,
        scheduler: Schedule = None,
        *,
        offload: bool = False,
        shared_state: SharedObjects = None,
    ) -> None:
        members = require_optimizers(optimizers)
        self.optimizer = optimizer = CombinedOptimizer(members) if members[1:] else members[0]
        self.model = require_model(model)
        self.schedulers = Schedulers(require_schedulers(scheduler, members), members)
        self.user_state = UserState(shared_state)
        in_model = named_values(model)
        self.layout = ModelLayout(model, in_model)
        self._extra_names = list(filter(is_extra_state, in_model))
        tensors = {name: each for name, each in in_model.items() if not is_extra_state(name)}
        require_own_parameters(members, tensors)
        self.groups = ParameterGroups(optimizer, self.schedulers, tensors)
        self.parameters = [each for group in self.groups.current for each in group]
        self.weights = self.groups.weights(self.groups.current)
        """The optimizer's parameters come first, and then the rest of the model."""
        if (count := len(self.weights)) > MAX_WEIGHTS:
            raise UsageError(
                f"the model has {count:,} parameters and buffers, and the limit is "
                f"{MAX_WEIGHTS:,}; stack the small ones, such as those of its experts"
            )
        for name, weight in self.weights.items():
            require_weight(name, weight, is_wrapper=is_wrapper(weight))
        self._offload = offload
        self.is_sharded = any(map(is_sharded, self.weights.values()))
        if offload and self.is_sharded:
            raise UsageError("offload=True cannot be used with FSDP2, which has its own policy")
        others = list(self.weights.items())[len(self.parameters) :]
        self._buffer_names = [n for n, each in others if not isinstance(each, torch.nn.Parameter)]
        self.buffers = ModuleBuffers(model, self._buffer_names + self._extra_names)
        self.hyperparameters = Hyperparameters(optimizer)
        self.norms = PreconditionedNorms(optimizer, self.parameters)
        self._masters = MasterWeights(optimizer, self.parameters, offload=offload)
        self._optimizer_state = OptimizerState(optimizer, self.schedulers, self._masters)
        self.steps_begun = 0
        """The inner optimizer has been called so often, whether or not it has finished."""
        self._first_flags = {each: each.requires_grad for each in self.parameters}
        self.note_modes()
        self.require_portable()

    @property
    def trainable(self) -> bytes:
        """It has a byte for each parameter."""
        return bytes(parameter.requires_grad for parameter in self.parameters)

    @property
    def toggled(self) -> dict[int, bool]:
        """It says whether each parameter is trained now, unless it was built that way."""
        flags = zip(self.parameters, map(bool, self.usual_trainable), strict=False)
        return {i: now for i, (p, now) in enumerate(flags) if now != self._first_flags.get(p)}

    def note_modes(self) -> None:
        """Call it inside `step()`, since a loop may switch these for a while between two calls.

        A GAN freezes its critic for the generator's turn, and a schedule-free optimizer has a
        setting that says whether it is being evaluated. A state has them as they were last noted.
        """
        self.usual_trainable = self.trainable
        self._switches = [
            {key: each for key, each in group.items() if isinstance(each, bool)}
            for group in self.optimizer.param_groups
        ]

    def gradients(self) -> dict[int, torch.Tensor]:
        """Returns them by index, and dense. A frozen parameter may still hold one from before."""
        return {
            index: as_real(each.grad.to_dense() if each.grad.is_sparse else each.grad)
            for index, each in enumerate(self.parameters)
            if each.grad is not None and each.requires_grad
        }

    def train_only(self, flags: Iterable[tuple[int, int]]) -> None:
        """Freezes or unfreezes the parameters with these indices."""
        for index, is_trainable in flags:
            parameter = self.parameters[index]
            parameter.requires_grad_(bool(is_trainable) and as_real(parameter).is_floating_point())

    def regroup(self, groups: Groups) -> None:
        """Trains these groups from now on. The parameters of the first ones keep their indices."""
        self.groups.replace(groups)
        self.parameters[:] = [each for group in groups for each in group]
        self.weights = self.groups.weights(groups)
        self.note_modes()
        self.norms.forget_scales()

    def step(
        self, gradients: dict[int, torch.Tensor], factor: float = 1.0, *, takes_over: bool = False
    ) -> None:
        """Steps these parameters with `factor` times these gradients.

        A parameter's own gradient is scaled in place. Any other is left unchanged, unless this
        `takes_over`. It then empties the dict, and the optimizer may write to the tensors.
        """
        self.norms.forget_scales()
        stepped, state = list(gradients), self.optimizer.state
        with self._masters.in_optimizer(stepped) as masters:
            own_grads = [master.grad for master in masters]
            new = [masters[index] for index in stepped if not state.get(masters[index])]
            try:
                _give_gradients(masters, gradients, factor, takes_over=takes_over)
                self.steps_begun += 1
                self.optimizer.step()
            except RuntimeError as error:
                for master in new if is_out_of_memory(error) else ():
                    state.pop(master, None)  # It may have only some of its moments.
                raise
            finally:
                for master, grad in zip(masters, own_grads, strict=True):
                    master.grad = grad
        self._masters.write_back(stepped)

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        """Only some peers call `step()` under autocast, and all must get the same bits."""
        with ExitStack() as stack:
            for kind in {"cpu", self.parameters[0].device.type}:
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def backup(self, indices: Iterable[int]) -> StepBackup:
        """Call it before these parameters are stepped."""
        weights = {w: None for i in indices for w in (self.parameters[i], self._masters.of(i))}
        return StepBackup(self.optimizer, list(weights))

    # One parameter is read and written through these.

    def precision_of(self, index: int) -> torch.dtype:
        """Returns the dtype in which a parameter is stepped."""
        return as_real(self._masters.of(index)).dtype

    def device_of(self, index: int) -> torch.device:
        """Returns where a parameter is stepped."""
        return torch.device("cpu") if self._offload else self.parameters[index].device

    def place(self, index: int, tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        """Takes a tensor of a parameter's shape to where that is stepped, and splits it alike."""
        if is_sharded(tensor):
            return tensor.clone() if copy else tensor
        if is_sharded(parameter := self.parameters[index]):
            return spread_like(parameter, tensor)
        return move(tensor, self.device_of(index), copy=copy)

    def master(self, index: int) -> torch.Tensor:
        """Returns the very values that the optimizer steps."""
        return as_real(self._masters.of(index).detach())

    def read(self, index: int, *, rounded: bool = False) -> torch.Tensor:
        """Returns a placed copy, in float32 or wider. `rounded` ignores its master."""
        weight = as_real(self.parameters[index].detach()) if rounded else self.master(index)
        dtype = at_least_float32(weight.dtype)
        if is_sharded(weight):
            return weight.to(dtype, copy=True)
        copy = Device.of(self.device_of(index)).empty(weight.shape, dtype)
        copy_across([(copy, weight)])
        return copy

    def write(self, index: int, values: torch.Tensor) -> None:
        assign(self.master(index), values)
        self._masters.write_back([index])

    def absorb_edits(self, indices: Iterable[int] | None = None) -> None:
        """With `offload`, has the next step start from what the user has put in the parameters."""
        self._masters.absorb_edits(range(len(self.parameters)) if indices is None else indices)

    def training_state_of(self, indices: Collection[int]) -> dict[int, Any]:
        """Returns a portable copy of the master and the moments of each of these parameters."""
        masters, moments = self._masters.state(), self._optimizer_state.read()["optimizer"]["state"]
        states = {index: [masters.get(index), moments.get(index, {})] for index in indices}
        return dict(copy_to_first(to_portable(states)))

    def load_training_states(self, states: Mapping[int, Any]) -> None:
        for index, (master, _) in states.items():
            if master is not None:
                self.write(index, master)
        self._optimizer_state.load_moments({i: copy_to_cpu(each[1]) for i, each in states.items()})
        self.norms.forget_scales()

    # The rest is about the whole state.

    def state(self) -> State:
        """It holds the very tensors of the model and the optimizer, and their local values."""
        agreed, own = self.buffers.agreed, self._optimizer_state.read()
        # The user may have added a group that we have yet to take in.
        groups = own["optimizer"]["param_groups"][: len(self.groups.current)]
        pairs = zip(groups, self._switches, strict=False)
        own["optimizer"]["param_groups"] = [group | switches for group, switches in pairs]
        return {
            "kinds": self._kinds(self.groups.current),
            "weights": self.weights | {name: agreed[name] for name in self._buffer_names},
            "aliases": self.groups.aliases,
            "masters": self._masters.state(),
            **own,
            "strategy": {},
            "extra": {name: agreed[name] for name in self._extra_names},
            "shared_state": self.user_state.state(),
            "ledger": {},
        }

    def describe(self, run: RunIdentity, like: Description | None = None) -> Description:
        """With `like`, describes the replica as it would be with the groups that that one has."""
        groups = self.groups.current if like is None else self.groups_like(like)
        weights = {name: layout_of(each) for name, each in self.groups.weights(groups).items()}
        indices = iter(range(len(weights)))
        return Description(
            weights=weights,
            buffers=self._buffer_names,
            extra_states=len(self._extra_names),
            kinds=self._kinds(groups),
            groups=[[next(indices) for _ in group] for group in groups],
            run=run,
        )

    def groups_like(self, other: Description) -> Groups:
        return self.groups.like(list(other.weights), list(map(len, other.groups)))

    def lasting(self, state: State, *, shared: Collection[str]) -> State:
        """Returns a portable copy that later steps leave alone, but for the `shared` weights."""
        uncopied = {*shared, *self._buffer_names}
        weights = {name: each.detach() for name, each in state["weights"].items()}
        copied = {n: each for n, each in weights.items() if n not in uncopied or is_sharded(each)}
        copy: State = copy_to_first(outline(state | {"weights": copied}))
        return copy | {"weights": weights | copy["weights"]}

    def drop_moments(self) -> None:
        """Makes room for those of a state that is about to be loaded."""
        self._optimizer_state.drop_moments()

    def require_portable(self) -> None:
        self._optimizer_state.require_portable(list(self.weights))
        self.user_state.require_portable()

    def require_loadable(self, state: State) -> None:
        self._optimizer_state.with_local_values(state)
        from_portable(state["extra"])
        self.user_state.require_loadable(state["shared_state"])

    def load(self, state: State, *, keep_moments: bool = False) -> None:
        """Takes `state` over, with its tensors. It must have the groups that we have.

        A weight that it leaves out is empty or on the meta device, and stays as it is.
        """
        own, agreed = self._optimizer_state.with_local_values(state), self.buffers.agreed
        values = dict(zip(self.weights, state["weights"].values(), strict=True))
        for name, weight in self.weights.items():
            if name not in agreed and values[name].numel() and not values[name].is_meta:
                assign(weight, values[name])
        self.buffers.load(
            values | dict(zip(self._extra_names, state["extra"].values(), strict=True))
        )
        self.norms.forget_scales()
        if keep_moments:
            own["optimizer"]["state"] = self.optimizer.state_dict()["state"]
        self._masters.forget()
        self._optimizer_state.load(own)
        self._masters.load(state["masters"])
        self.schedulers.cover_groups()
        self.hyperparameters.forget_changes()
        self.user_state.load(state["shared_state"])

    def _kinds(self, groups: Groups) -> dict[str, Any]:
        kinds: dict[str, Any] = {
            "optimizer": name_of(self.optimizer),
            "scheduler": self.schedulers.name,
            "group_sizes": list(map(len, groups)),
        }
        if earlier := members_of(self.optimizer)[:-1]:
            kinds["groups_of_optimizers"] = [len(each.param_groups) for each in earlier]
        if names := self.user_state.names:
            kinds["shared_state"] = names
        return kinds | {"master_dtype": "float32"} if self._masters.add_precision else kinds


@torch.no_grad()
def _give_gradients(
    masters: list[torch.Tensor],
    gradients: dict[int, torch.Tensor],
    factor: float,
    *,
    takes_over: bool,
) -> None:
    unscaled = []
    for index, master in enumerate(masters):
        gradient = gradients.pop(index, None) if takes_over else gradients.get(index)
        if gradient is None:
            master.grad = None
        elif gradient is master.grad or (takes_over and _are_alike(gradient, master)):
            master.grad = gradient
            unscaled.append(gradient)
        else:
            if factor != 1:
                gradient = gradient.to(at_least_float32(gradient.dtype)) * factor
            master.grad = torch.empty_like(master)
            assign(as_real(master.grad), gradient)
    if unscaled and factor != 1:
        torch._foreach_mul_(list(map(local_part, unscaled)), factor)


def _are_alike(*tensors: torch.Tensor) -> bool:
    """Fused kernels take a gradient's memory layout to be its parameter's."""
    return len({(each.dtype, each.device, each.shape, each.stride()) for each in tensors}) == 1
