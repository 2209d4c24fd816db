"""Takes the base out of a checkpoint's `weights`, and puts placeholders back in the same order."""

from collections.abc import Mapping
from typing import Any

import torch

from peergrad.optim._state._state import State
from peergrad.optim._state._tree import layout_of


def without_base(state: State, base: Mapping[str, str]) -> State:
    """Returns the state with a `base`, which describes the weights that have these digests."""
    weights, entries = {}, {}
    for index, (name, weight) in enumerate(state["weights"].items()):
        if name in base and index not in state["masters"]:
            dtype, shape = layout_of(weight)
            entries[name] = {"index": index, "dtype": dtype, "shape": shape, "digest": base[name]}
        else:
            weights[name] = weight
    return state | {"weights": weights, "base": entries}


def all_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Those that it lacks are on the meta device. Returns None if it is damaged."""
    stored, base = checkpoint.get("weights"), checkpoint.get("base")
    if not (isinstance(stored, dict) and isinstance(base, dict)):
        return None
    others = [(name, weight) for name, weight in stored.items() if name not in base]
    count, placed = len(others) + len(base), {}
    for name, entry in base.items():
        if (placeholder := _placeholder(entry)) is None or entry["index"] not in range(count):
            return None
        placed[entry["index"]] = name, stored.get(name, placeholder)
    if len(placed) < len(base):
        return None
    rest = iter(others)
    return dict(placed.get(index) or next(rest) for index in range(count))


def lacking(checkpoint: Mapping[str, Any]) -> dict[int, str]:
    """Returns the digests of the weights that it lacks, by their index."""
    entries = checkpoint["base"].items() if checkpoint["peergrad_format"] >= 6 else ()
    return {each["index"]: each["digest"] for n, each in entries if n not in checkpoint["weights"]}


def _placeholder(entry: object) -> torch.Tensor | None:
    match entry:
        case {"index": int(), "dtype": str(dtype), "shape": [*shape], "digest": str()}:
            try:
                return torch.empty(shape, dtype=vars(torch)[dtype], device="meta")
            except (KeyError, RuntimeError, TypeError):
                pass
    return None
