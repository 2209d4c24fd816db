"""Loads from the tensors of a checkpoint, which stay the caller's, with no copy in between."""

from collections.abc import Mapping
from typing import Any

import torch

from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import local_part
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import copy_to_cpu
from peergrad.utils import map_leaves


def borrow(state: State, ours: Mapping[str, torch.Tensor]) -> State:
    """Returns it for a snapshot, given our weights in its order. Those that it lacks are empty."""
    owners = {local_part(each).data_ptr(): name for name, each in ours.items()}
    weights = {}
    for name, (their_name, weight) in zip(ours, state["weights"].items(), strict=True):
        values = torch.empty(0, device="cpu") if weight.is_meta else weight.detach().to_dense()
        # If the caller has swapped two weights of a `state_dict()`, one would overwrite the other.
        is_anothers = values.data_ptr() and owners.get(values.data_ptr(), name) != name
        weights[their_name] = copy_to_cpu(values) if is_anothers else values
    return state | {"weights": weights}


def own(state: State, replica: Replica, *, places_strategy: bool) -> State:
    """Copies the tensors that a load would keep, each straight to where it will stay.

    Without `places_strategy`, that part is left for its runner to copy.
    """

    def placed(tree: Any, index: object) -> Any:
        if type(index) is not int or index not in range(len(replica.parameters)):
            return copy_to_cpu(tree)
        shape = replica.parameters[index].shape

        def copy(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and leaf.dim() and leaf.shape == shape:
                return replica.place(index, leaf.detach(), copy=True)
            return copy_to_cpu(leaf)

        return map_leaves(tree, copy)

    def by_parameter(part: Any) -> Any:
        if not isinstance(part, dict):
            return copy_to_cpu(part)
        return {index: placed(each, index) for index, each in part.items()}

    names = zip(replica.weights, state["weights"], strict=True)
    buffers = {
        theirs: state["weights"][theirs] for n, theirs in names if n in replica.buffers.agreed
    }
    optimizer = state["optimizer"]
    return state | {
        "weights": state["weights"] | copy_to_cpu(buffers),
        "optimizer": copy_to_cpu(optimizer | {"state": {}})
        | {"state": by_parameter(optimizer["state"])},
        "strategy": {
            key: by_parameter(part) if places_strategy else part
            for key, part in state["strategy"].items()
        },
        "scheduler": copy_to_cpu(state["scheduler"]),
        "extra": copy_to_cpu(state["extra"]),
        "shared_state": copy_to_cpu(state["shared_state"]),
    }
