"""Gets back the weights and the inner optimizer's state from before a step."""

from collections.abc import Sequence
from typing import Any

import torch

from peergrad.averaging import copy_across, copy_to_host
from peergrad.optim._state._portable import to_portable
from peergrad.optim._state._shards import local_part
from peergrad.optim._state._tree import tensors_in
from peergrad.utils import map_leaves


class StepBackup:
    """This holds copies of them on the host."""

    def __init__(self, optimizer: torch.optim.Optimizer, weights: Sequence[torch.Tensor]) -> None:
        self._optimizer = optimizer
        # This copies the containers, and holds on to any tensor that the step replaces.
        self._contents = map_leaves([self._state(), self._settings()], lambda leaf: leaf)
        tensors = list(map(local_part, tensors_in(to_portable([weights, self._contents]))))
        self._copies = list(zip(tensors, copy_to_host(tensors), strict=True))

    def restore(self) -> None:
        state, settings = self._contents
        self._optimizer.state.clear()
        self._optimizer.state.update(state)
        for group, saved in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(saved)
        copy_across(self._copies)

    def _state(self) -> dict[Any, Any]:
        pairs = self._optimizer.state.items()
        return {key: each for key, each in pairs if not isinstance(each, dict) or each}

    def _settings(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{key: each for key, each in group.items() if key != "params"} for group in groups]
