"""Defines a training state as plain data: tensors, dicts, lists and scalars."""

from typing import Any, TypeAlias

import torch

from peergrad.optim._state._hyperparameters import shared_settings
from peergrad.optim._state._portable import to_portable
from peergrad.optim._state._shards import gather, is_sharded
from peergrad.optim._state._tree import digest_of_tree, is_plain
from peergrad.utils import map_leaves

State: TypeAlias = dict[str, Any]
STATE_KEYS = (
    *("kinds", "weights", "aliases", "masters"),
    *("optimizer", "scheduler", "strategy", "extra", "shared_state", "ledger"),
)
"""docs/internals/formats.md describes them."""


def is_state(state: object) -> bool:
    match state:
        case {
            "kinds": dict(kinds),
            "weights": dict(weights),
            "aliases": dict(),
            "masters": dict(masters),
            "optimizer": {"state": dict(moments), "param_groups": list(groups)},
            "scheduler": dict() | None,
            "strategy": dict(),
            "extra": dict(),
            "shared_state": dict(),
            "ledger": dict(),
        }:
            tensors = [*weights.values(), *masters.values()]
            shapes = dict(enumerate(getattr(each, "shape", None) for each in weights.values()))
            return (
                all(isinstance(each, torch.Tensor) for each in tensors)
                and all(each.shape == shapes.get(index) for index, each in masters.items())
                and all(isinstance(each, dict) for key, each in moments.items() if type(key) is int)
                and all(
                    isinstance(each, dict) and type(each.get("params")) is list for each in groups
                )
                and is_plain([kinds, [each["params"] for each in groups]])
            )
    return False


def are_flags(flags: object, state: State) -> bool:
    """Tells whether it is a dict with True or False for some of the state's parameters."""
    count = sum(len(group["params"]) for group in state["optimizer"]["param_groups"])
    return isinstance(flags, dict) and all(
        type(index) is int and 0 <= index < count and isinstance(flag, bool)
        for index, flag in flags.items()
    )


def outline(state: State) -> State:
    """Returns it for its shapes and plain values. Shards stay so, and no other rank need ask."""
    # A weight's class is the model's business, so only its values are part of a state.
    weights = {name: weight.detach() for name, weight in state["weights"].items()}
    return dict(to_portable(state | {"weights": {}})) | {"weights": weights}


def whole(state: State) -> State:
    """It shares all but its sharded tensors with `state`."""
    return dict(map_leaves(outline(state), gather))


def without_shards(state: State) -> State:
    """Takes part in another rank's `whole`, and returns it with None for each sharded tensor."""

    def pass_on(leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        gather(leaf)
        return None

    return dict(map_leaves(outline(state), pass_on))


def digest_of(state: State) -> bytes:
    """Hashes all that decides the next step. Names and machine options do not."""
    optimizer = state["optimizer"]
    moments = sorted(optimizer["state"].items(), key=lambda item: repr(item[0]))
    settings = [list(shared_settings(group).items()) for group in optimizer["param_groups"]]
    parts = [state["kinds"], list(state["weights"].values()), moments, state["scheduler"]]
    # Left out when empty, so that a checkpoint of format 1 keeps its digest.
    later_parts = [(key, state[key]) for key in ("masters", "strategy") if state[key]]
    later_parts += [(key, list(state[key].values())) for key in ("extra", "base") if state.get(key)]
    later_parts += [(key, state[key]) for key in ("shared_state", "ledger") if state.get(key)]
    return digest_of_tree([*parts, digest_of_tree(settings), *later_parts])
