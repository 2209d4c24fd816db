"""A round keeps the weights whose edits it has accepted, so that a peer that replays it gets them.

Each peer logs its own copy, so they cost no traffic among peers that have made the edit themselves.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import torch

from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import assign, copy_to_first
from peergrad.optim._state._sketch import SKETCH, project
from peergrad.optim._state._tree import as_real, layout_of

Patches: TypeAlias = Mapping[int, Any]
"""For the index of each edited weight, it has a list of that weight, its training state if that is
needed, and whether a step has followed the edit. It has None instead if the edits were too large to
keep, and the round cannot be replayed."""


def make_patches(
    replica: Replica, loop: InnerLoop, names: Collection[str], *, may_copy: bool, stepped_on: bool
) -> Patches:
    """With `stepped_on`, a step has followed the edits, and so they have reached the moments."""
    weights = {i: each for i, (name, each) in enumerate(replica.weights.items()) if name in names}
    if not (may_copy and weights):
        return dict.fromkeys(weights)
    trained = [index for index in weights if index < len(replica.parameters)]
    weights |= {index: loop.agreed_weight(index) for index in trained}
    states = replica.training_state_of(trained if stepped_on else ())
    return {
        index: [copy_to_first(each), states.get(index), stepped_on]
        for index, each in weights.items()
    }


def sketch_of(patches: Patches) -> bytes:
    """Returns a few sums of the edited weights, which differ only a little if those do."""
    weights = [as_real(each[0]) for each in patches.values() if each is not None]
    return SKETCH.pack(*project(weights).tolist()) if weights else b""


def can_apply(replica: Replica, patches: Patches) -> bool:
    weights = list(replica.weights.items())
    for index, patch in patches.items():
        name, weight = weights[index]
        match patch:
            case [torch.Tensor() as value, None | [torch.Tensor() | None, dict()], bool()] if (
                layout_of(value) == layout_of(weight) and name not in replica.buffers.agreed
            ):
                continue
        return False
    return True


def apply_patches(replica: Replica, loop: InnerLoop, patches: Patches) -> bool:
    """Returns whether they belong to the last step, and not to the time since."""
    weights = list(replica.weights.values())
    for index, (value, *_) in patches.items():
        assign(weights[index], value)
    trained = [index for index in patches if index < len(replica.parameters)]
    if loop.takes_local_steps:
        loop.accept_edits(trained)
        loop.follow_edits()
    if states := {index: patches[index][1] for index in trained if patches[index][1] is not None}:
        replica.load_training_states(states)
    return any(stepped_on for *_, stepped_on in patches.values())
