"""A training state as plain data: tensors, dicts, lists and scalars."""

from typing import Any, TypeAlias

import torch
import xxhash

from peergrad.optim._tree import bytes_of, copy_to_cpu, describe, split_tensors
from peergrad.utils import serialize

State: TypeAlias = dict[str, Any]
"""Its keys are those that `is_state` looks for. docs/training.md describes them."""

# They choose a kernel for this machine, and say nothing about the training.
MACHINE_OPTIONS = ("foreach", "fused", "capturable")


def is_state(state: object) -> bool:
    match state:
        case {
            "kinds": dict(),
            "weights": dict(weights),
            "aliases": dict(),
            "optimizer": {"state": dict(moments), "param_groups": list(groups)},
            "scheduler": dict() | None,
        }:
            return (
                all(isinstance(each, torch.Tensor) for each in weights.values())
                and all(isinstance(each, dict) for each in moments.values())
                and all(isinstance(each, dict) and "params" in each for each in groups)
            )
    return False


def digest_of(state: State) -> bytes:
    """Of all that decides the next step. Names and machine options do not."""
    moments = sorted(state["optimizer"]["state"].items(), key=lambda item: repr(item[0]))
    parts = [state["kinds"], list(state["weights"].values()), moments, state["scheduler"]]
    return _digest([*parts, settings_digest(state["optimizer"]["param_groups"])])


def settings_digest(groups: list[dict[str, Any]]) -> bytes:
    """Of the learning rate and the like, which the user may change at any time."""
    left_out = (*MACHINE_OPTIONS, "params", "param_names")
    return _digest([[(key, g[key]) for key in sorted(g) if key not in left_out] for g in groups])


def difference(ours: State, theirs: State) -> str | None:
    """Why `theirs` cannot take the place of `ours`, if it cannot."""
    weights, others = ours["weights"], theirs["weights"]
    for (name, weight), (other_name, other) in zip(weights.items(), others.items(), strict=False):
        # Names may differ, as under a wrapper such as `torch.compile`, but not change places.
        if name != other_name and name in others and other_name in weights:
            return f"the optimizer has {name} in the place of {other_name}; use the same order"
        if describe(weight) != describe(other):
            return f"{name} is {_show(weight)}, not {_show(other)}"
    for name, kind in ours["kinds"].items():
        if kind != theirs["kinds"].get(name):
            return f"{name} is {kind}, not {theirs['kinds'].get(name)}"
    if len(weights) != len(others):
        return f"it has {len(weights)} weights and buffers, not {len(others)}; is `model` the same?"
    groups = [[g["params"] for g in each["optimizer"]["param_groups"]] for each in (ours, theirs)]
    if groups[0] != groups[1]:
        return "the optimizer's parameter groups hold other parameters"
    return None


def _digest(tree: Any) -> bytes:
    skeleton, tensors = split_tensors(tree)
    digest = xxhash.xxh3_128(serialize(skeleton))
    for tensor in tensors:
        digest.update(bytes_of(copy_to_cpu(tensor)))
    return digest.digest()


def _show(tensor: torch.Tensor) -> str:
    dtype, shape = describe(tensor)
    return f"{dtype} {list(shape)}"
