"""Reads and writes all that a model's `state_dict()` holds besides its parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from peergrad.optim._state._fingerprints import fingerprints
from peergrad.optim._state._names import (
    EXTRA_STATE,
    is_extra_state,
    list_names,
    named_values,
    plain_naming,
)
from peergrad.optim._state._portable import from_portable, local_values, to_portable
from peergrad.optim._state._shards import assign, gather, is_sharded
from peergrad.optim._state._tree import copy_to_cpu, have_same_bits, layout_of, tensors_in
from peergrad.utils import UsageError, map_leaves


class ModuleState:
    """Its values are portable copies on the CPU, by name. Modules may replace or resize theirs."""

    def __init__(self, model: torch.nn.Module | None, names: Sequence[str]) -> None:
        self._model = model
        self._names = names

    def read(self, *, like: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A buffer that is still as in `like` is copied from there, and stays on its device."""
        live = self._live()
        values = live | _unchanged_on_devices(live, like or {})
        return dict(copy_to_cpu({name: _whole(name, value) for name, value in values.items()}))

    def write(self, values: Mapping[str, Any]) -> None:
        if not values or (model := self._model) is None:
            return
        live, registered = self._live(), set(map(id, model.buffers()))
        extra, derived, unchanged = {}, {}, _unchanged_on_devices(live, values)
        for name, value in values.items():
            if name in unchanged:
                continue
            if is_extra_state(name):
                if not have_same_bits(_whole(name, live[name]), value):
                    extra[name] = from_portable(_on_device_of(live[name], value))
            elif id(live[name]) in registered:
                _write_buffer(live[name], value)
            elif not have_same_bits(gather(live[name]), value):
                derived[name] = value.clone()
        if extra:
            _set_extra_states(model, extra)
        if derived:
            _load_derived(model, derived)

    def _live(self) -> dict[str, Any]:
        in_model = named_values(self._model) if self._names else {}
        if missing := [name for name in self._names if name not in in_model]:
            raise UsageError(
                f"the model no longer has {missing[0]}, so it cannot be shared; keep it, or "
                "register it with persistent=False"
            )
        return {name: in_model[name] for name in self._names}


class ModelLayout:
    """This remembers the parts of the model's state when it joined, since only those travel."""

    def __init__(self, model: torch.nn.Module | None, values: Mapping[str, Any]) -> None:
        self._model = model
        self._names = set(values)
        # FSDP2 swaps its parameters by itself.
        whole = ((name, each) for name, each in values.items() if not is_sharded(each))
        self._parameters = {n: each for n, each in whole if isinstance(each, torch.nn.Parameter)}

    def require_same(self) -> None:
        values = named_values(self._model)
        if new := [name for name in values if name not in self._names]:
            raise UsageError(
                f"the model has gained {list_names(new)} since it joined the run, which no peer or "
                "checkpoint would get; create it before you wrap the optimizer, or register a "
                "cache with persistent=False"
            )
        if gone := [n for n, each in self._parameters.items() if values.get(n) is not each]:
            raise UsageError(
                f"the model has replaced {list_names(gone)} since it joined the run, which no peer "
                "or checkpoint would get; change the values in place, as load_state_dict() does"
            )


def _unchanged_on_devices(live: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `known` that a buffer on a device is equal to. Only fingerprints cross."""
    alike = {
        name: each
        for name, each in live.items()
        if name in known
        and not (is_extra_state(name) or each.is_cpu or is_sharded(each))
        and layout_of(each) == layout_of(known[name])
    }
    theirs = fingerprints({name: known[name] for name in alike})
    return {name: known[name] for name, each in fingerprints(alike).items() if each == theirs[name]}


def _whole(name: str, value: Any) -> Any:
    if not is_extra_state(name):
        return gather(value)
    for path, kind in local_values(value):
        raise UsageError(
            f"{name}{path} is a {kind}, which can be neither sent nor saved; have "
            "get_extra_state() return only tensors, numbers, strings, bytes, lists and dicts"
        )
    return map_leaves(to_portable(value), gather)


def _on_device_of(ours: Any, value: Any) -> Any:
    """Returns a copy whose tensors are where ours are, since a module may keep them as given."""
    devices = [each.device for each in tensors_in(ours)]
    places = iter(devices)

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.to(next(places, devices[-1] if devices else leaf.device), copy=True)

    return map_leaves(value, move)


def _write_buffer(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if layout_of(buffer) == layout_of(value):
        assign(buffer, value)
    else:  # It stays the same object, which DDP and the module both hold.
        buffer.data = value.to(buffer.device, copy=True)


def _set_extra_states(model: torch.nn.Module, states: Mapping[str, Any]) -> None:
    plain = plain_naming(model)
    modules = {
        plain(f"{path}.{EXTRA_STATE}".removeprefix(".")): module
        for path, module in model.named_modules(remove_duplicate=False)
    }
    for name, state in states.items():
        modules[name].set_extra_state(state)


def _load_derived(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """A hook has made these for the `state_dict()`, so only loading that can take them back."""
    plain, state = plain_naming(model), model.state_dict()
    for name in state:
        state[name] = tensors.get(plain(name), state[name])
    model.load_state_dict(state)
