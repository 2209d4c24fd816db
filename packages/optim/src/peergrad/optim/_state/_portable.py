"""Puts what `state_dict()` gives into a form that can be saved and sent without pickle.

That form has only tensors and plain data. A tensor subclass becomes its parts, with the name of its
class, which is looked up among those that the program has already imported.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from peergrad.optim._state._shards import is_sharded, local_part
from peergrad.utils import MismatchError, map_leaves

# Stands for a value that cannot travel, such as a function. Each peer keeps its own.
_LOCAL = "<peergrad: local value>"
_DTYPE, _SUBCLASS = "<peergrad: dtype>", "<peergrad: tensor subclass>"
_PLAIN = bool | int | float | str | bytes | None


def to_portable(tree: Any) -> Any:
    """Keeps tensors and plain data, and marks whatever else is there as local."""
    return map_leaves(tree, _portable_leaf)


def from_portable(tree: Any, ours: Any = _LOCAL) -> Any:
    """Undoes `to_portable`, with the local values of `ours`, our own state of the same kind."""
    if isinstance(tree, dict):
        if _DTYPE in tree:
            return _dtype_named(tree[_DTYPE])
        if _SUBCLASS in tree:
            return _assemble(from_portable(tree[_SUBCLASS]))
        known = ours if isinstance(ours, dict) else {}
        restored = {key: from_portable(each, known.get(key, _LOCAL)) for key, each in tree.items()}
        return Counter(restored) if isinstance(ours, Counter) else restored
    if isinstance(tree, list | tuple):
        known = dict(enumerate(ours)) if isinstance(ours, list | tuple) else {}
        return type(tree)(from_portable(each, known.get(i, _LOCAL)) for i, each in enumerate(tree))
    if isinstance(tree, str) and tree == _LOCAL:
        if ours is _LOCAL:
            raise MismatchError("the state holds a value that is neither a tensor nor plain data")
        return ours
    return tree


def local_values(tree: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yields the path and the type of each value that would not come back as it was."""
    if isinstance(tree, dict):
        for key, each in tree.items():
            if isinstance(key, _PLAIN):
                yield from local_values(each, f"{path}[{key!r}]")
            else:
                yield path, f"dict with a {type(key).__name__} for a key"
    elif isinstance(tree, list | tuple) and not hasattr(tree, "_fields"):
        for index, each in enumerate(tree):
            yield from local_values(each, f"{path}[{index}]")
    elif isinstance(tree, torch.Tensor):
        if is_sharded(tree) and is_subclass(local_part(tree)):
            yield path, f"sharded {type(local_part(tree)).__name__}"
        elif tree.is_quantized or tree.layout != torch.strided:
            yield path, "quantised or sparse tensor"
        elif is_subclass(tree) and any(local_values(_take_apart(tree))):
            yield path, type(tree).__name__
    elif _portable_leaf(tree) is _LOCAL or (isinstance(tree, int) and not -(2**63) <= tree < 2**64):
        yield path, type(tree).__name__


def is_subclass(tensor: object) -> bool:
    """Tells whether it is a tensor that is more than its values, its device and its sharding."""
    if not isinstance(tensor, torch.Tensor) or type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return False
    # A backend that is written in Python has a subclass for all the tensors of its device.
    is_backend = not (tensor.is_cpu or hasattr(tensor, "__tensor_flatten__")) and _wraps(tensor)
    return not (is_backend or is_sharded(tensor))


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Tells whether it is a subclass that keeps its values in other tensors."""
    return is_subclass(tensor) and _wraps(tensor)


def change_parts(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns a subclass made of `change` of each of its parts, as its own `to` may not keep."""
    if not is_subclass(tensor):
        return change(tensor)
    name, parts, *rest = _take_apart(tensor)
    return _assemble(
        [name, {key: change_parts(part, change) for key, part in parts.items()}, *rest]
    )


def _portable_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.generic):
        leaf = leaf.item()
    if isinstance(leaf, torch.Tensor):
        return {_SUBCLASS: to_portable(_take_apart(leaf))} if is_subclass(leaf) else leaf.detach()
    if isinstance(leaf, torch.dtype):
        return {_DTYPE: str(leaf).removeprefix("torch.")}
    return leaf if isinstance(leaf, _PLAIN) else _LOCAL


def _wraps(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _take_apart(tensor: Any) -> list[Any]:
    """Returns the name of its class, its parts, and what else it takes to put those together."""
    name = _name_of(type(tensor))
    if hasattr(tensor, "__tensor_flatten__"):
        keys, context = tensor.__tensor_flatten__()
        parts = {key: getattr(tensor, key) for key in keys}
        return [name, parts, context, tuple(tensor.shape), tensor.stride()]
    if _wraps(tensor):  # Nothing says where its values are.
        return [name, {}, object(), (), ()]
    return [name, {"values": tensor.as_subclass(torch.Tensor)}, dict(vars(tensor)), (), ()]


def _assemble(description: object) -> torch.Tensor:
    match description:
        case [str(name), dict(parts), context, tuple(shape), tuple(stride)]:
            kind: Any = next((c for c in _subclasses(torch.Tensor) if _name_of(c) == name), None)
            if kind is None:
                raise MismatchError(f"the state holds a {name:.200}; import that class first")
            if hasattr(kind, "__tensor_unflatten__"):
                whole: torch.Tensor = kind.__tensor_unflatten__(parts, context, shape, stride)
                return whole
            if isinstance(values := parts.get("values"), torch.Tensor) and type(context) is dict:
                plain: torch.Tensor = values.as_subclass(kind)
                vars(plain).update(context)
                return plain
    raise MismatchError("the state describes a tensor subclass wrongly")


def _subclasses(kind: type) -> Iterator[type]:
    """The newest comes first, since a notebook may have defined a class again."""
    children: list[type] = type.__subclasses__(kind)
    for each in reversed(children):
        yield each
        yield from _subclasses(each)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _dtype_named(name: object) -> torch.dtype:
    if isinstance(name, str) and isinstance(dtype := vars(torch).get(name), torch.dtype):
        return dtype
    raise MismatchError(f"the state holds the dtype {name!r:.80}, which this torch lacks")
