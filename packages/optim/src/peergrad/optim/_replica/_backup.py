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
    """Without `copies`, it can only tell that a step has changed nothing yet."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, weights: Sequence[torch.Tensor], *, copies: bool
    ) -> None:
        self._optimizer, self._weights = optimizer, list(weights)
        self._versions = self._read_versions()
        self._saved: tuple[Any, list[tuple[torch.Tensor, torch.Tensor]]] | None = None
        if copies:
            # This copies the containers, and holds on to any tensor that the step replaces.
            contents = map_leaves([self._state(), self._settings()], lambda leaf: leaf)
            tensors = [local_part(each) for each in tensors_in(to_portable([weights, contents]))]
            self._saved = contents, list(zip(tensors, copy_to_host(tensors), strict=True))

    def restore(self) -> bool:
        """Returns whether all is as it was."""
        if self._saved is None:
            return bool(self._read_versions() == self._versions)
        (state, settings), copies = self._saved
        self._optimizer.state.clear()
        self._optimizer.state.update(state)
        for group, saved in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(saved)
        copy_across(copies)
        return True

    def _state(self) -> dict[Any, Any]:
        pairs = self._optimizer.state.items()
        return {key: each for key, each in pairs if not isinstance(each, dict) or each}

    def _settings(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{key: each for key, each in group.items() if key != "params"} for group in groups]

    def _read_versions(self) -> Any:
        def version(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, torch.Tensor)
            return (id(leaf), leaf._version) if is_tensor else leaf  # noqa: SLF001

        return map_leaves([self._weights, self._state()], version)
