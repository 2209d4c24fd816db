"""Reads and loads the state of the inner optimizer and its scheduler, bit for bit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from peergrad.optim._replica._combined import CombinedOptimizer, members_of, name_of
from peergrad.optim._replica._masters import MasterWeights
from peergrad.optim._replica._schedulers import Schedulers
from peergrad.optim._state._hyperparameters import MACHINE_OPTIONS
from peergrad.optim._state._portable import change_parts, from_portable, is_subclass, local_values
from peergrad.optim._state._shards import spread_like
from peergrad.optim._state._state import State
from peergrad.utils import UsageError


class OptimizerState:
    """This stands between a state's `optimizer` and `scheduler`, and the user's objects."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        schedulers: Schedulers,
        masters: MasterWeights,
    ) -> None:
        self._optimizer = optimizer
        self._schedulers = schedulers
        self._masters = masters
        self._built_with = {what for what, _ in self._local_settings(self.read())}
        """Every peer makes these values for itself, as it does the functions of a `LambdaLR`."""

    def read(self) -> State:
        """It holds their very tensors, and their local values."""
        optimizer = self._optimizer.state_dict()
        # In one order on all peers, so that any of them can serve a part of one snapshot.
        optimizer["state"] = dict(sorted(optimizer["state"].items(), key=lambda at: repr(at[0])))
        return {"optimizer": optimizer, "scheduler": self._schedulers.state_dict()}

    def require_portable(self, names: Sequence[str]) -> None:
        """Raises if a new peer could not load the state. `names` are those of the parameters."""
        state, owner = self.read(), name_of(self._optimizer)
        found = [each for each in self._local_settings(state) if each[0] not in self._built_with]
        for key, moments in state["optimizer"]["state"].items():
            for path, kind in local_values(moments):
                where = names[key] if isinstance(key, int) and key < len(names) else repr(key)
                found.append((f"{owner}'s state[{where}]{path}", kind))
        for what, kind in found:
            raise UsageError(
                f"{what} is a {kind}, which can be neither sent nor saved, so nobody could join "
                "or resume this run; use one whose state_dict() holds only tensors and plain data"
            )

    def with_local_values(self, state: State) -> State:
        """Returns the two parts of a portable state in the form that `load` takes."""
        return {key: from_portable(state[key], ours) for key, ours in self.read().items()}

    def load(self, state: State) -> None:
        """Takes it over, with its tensors."""
        self.drop_moments()
        self._load_optimizer(state["optimizer"])
        self._schedulers.load_state_dict(state["scheduler"])

    def drop_moments(self) -> None:
        for each in members_of(self._optimizer):
            # A method of the optimizer's own might load into its old moments.
            if type(each).load_state_dict is torch.optim.Optimizer.load_state_dict:
                each.state.clear()

    def load_moments(self, moments: Mapping[int, Any]) -> None:
        """Takes over the portable state of just these parameters."""
        ours = self._optimizer.state_dict()
        state = ours["state"] | from_portable(dict(moments))
        # A parameter that was never stepped has no entry on the others, and must get none here.
        kept = {key: each for key, each in state.items() if key not in moments or each}
        self._load_optimizer(ours | {"state": kept})

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        optimizer = self._optimizer
        for new, old in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            new.update({key: old[key] for key in MACHINE_OPTIONS if key in old})
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        exact = {index: each for index in range(count) if (each := saved["state"].get(index))}
        with self._masters.in_optimizer(exact) as masters:
            plain = {}
            for index, moments in exact.items():
                for key, value in _tensors_of(moments):
                    moments[key] = spread_like(masters[index], value)
                # torch would cast a subclass, which need not survive that.
                plain[index] = {k: None if is_subclass(v) else v for k, v in moments.items()}
            whole = saved | {"state": saved["state"] | plain}
            parts = optimizer.split(whole) if isinstance(optimizer, CombinedOptimizer) else [whole]
            for member, part in zip(members_of(optimizer), parts, strict=True):
                _load_in_place(member, part)
            for index, moments in exact.items():
                loaded = optimizer.state[masters[index]]
                for key, value in moments.items():
                    loaded[key] = _exactly(value, loaded[key], masters[index])

    def _local_settings(self, state: State) -> Iterator[tuple[str, str]]:
        """A group that is added later has the values that the first was built with."""
        owner, optimizer = name_of(self._optimizer), state["optimizer"]
        for group in optimizer["param_groups"]:
            settings = {key: each for key, each in group.items() if key != "params"}
            yield from local_values(settings, f"{owner}'s param_groups[...]")
        others = {k: each for k, each in optimizer.items() if k not in ("state", "param_groups")}
        yield from local_values(others, f"{owner}'s state_dict()")
        yield from local_values(state["scheduler"], f"{self._schedulers.name}'s state")


def _load_in_place(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch would replace the containers, and settings that are tensors, which others may hold."""
    groups, state = optimizer.param_groups, optimizer.state
    numbered = saved | {"param_groups": list(map(_as_range, saved["param_groups"]))}
    # Newer torch warns of the cast that `_exactly` undoes, unless it is told to make none.
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)():
        optimizer.load_state_dict(numbered)
    moments = dict(optimizer.state)
    state.clear()
    state.update(moments)
    # They are copied, since an optimizer that loads in place still has the old ones.
    for group, loaded in zip(groups, map(dict, optimizer.param_groups), strict=True):
        for key, value in _tensors_of(group):
            if not value.dim() and isinstance(loaded.get(key), torch.Tensor | float):
                loaded[key] = value.fill_(float(loaded[key]))
        group.clear()
        group.update(loaded)
    optimizer.param_groups, optimizer.state = groups, state


def _as_range(group: dict[str, Any]) -> dict[str, Any]:
    """torch searches a list for each parameter, which takes minutes for many thousands."""
    indices = group["params"]
    span = range(indices[0], indices[0] + len(indices)) if indices else None
    return group | {"params": span} if span and list(span) == indices else group


def _tensors_of(values: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [(key, value) for key, value in values.items() if isinstance(value, torch.Tensor)]


def _exactly(saved: Any, loaded: Any, parameter: torch.Tensor) -> Any:
    """torch casts loaded state to the parameter's dtype and mangles text, which sets us apart.

    It also keeps the state's memory layout, which fused kernels take to be the parameter's.
    """
    if isinstance(saved, str | bytes):
        return saved
    if isinstance(saved, dict) and isinstance(loaded, dict) and saved.keys() == loaded.keys():
        return {key: _exactly(each, loaded[key], parameter) for key, each in saved.items()}
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(saved) == len(loaded):
        return type(saved)(_exactly(*pair, parameter) for pair in zip(saved, loaded, strict=True))
    if is_subclass(saved):
        return change_parts(saved, partial(torch.Tensor.to, device=parameter.device))
    if not (isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor)):
        return loaded
    like = parameter if saved.shape == parameter.shape else loaded
    if (loaded.dtype, loaded.stride()) == (saved.dtype, like.stride()):
        return loaded
    return torch.empty_like(like, dtype=saved.dtype, device=loaded.device).copy_(saved)
