"""Reads and loads the objects that the user has passed as `shared_state`."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from peergrad.optim._arguments import SharedObjects, require_shared_state
from peergrad.optim._state._fingerprints import fingerprints
from peergrad.optim._state._names import list_names
from peergrad.optim._state._portable import from_portable, local_values, to_portable
from peergrad.optim._state._shards import is_sharded, spread_like
from peergrad.optim._state._tree import digest_of_tree, tensors_in
from peergrad.utils import MismatchError, UsageError, map_leaves

logger = logging.getLogger("peergrad.optim")


class UserState:
    """No round carries these objects. They stay equal because `on_step` does the same to each."""

    def __init__(self, objects: SharedObjects) -> None:
        self._objects = dict(sorted(require_shared_state(objects).items()))
        self._marks: tuple[int, dict[str, bytes]] | None = None
        self._has_warned = False

    @property
    def names(self) -> list[str]:
        return list(self._objects)

    def state(self) -> dict[str, Any]:
        """It holds their very tensors."""
        return {name: each.state_dict() for name, each in self._objects.items()}

    def require_portable(self) -> None:
        for path, kind in local_values(self.state()):
            raise UsageError(
                f"shared_state{path} is a {kind}, which can be neither sent nor saved; have its "
                "state_dict() return only tensors, numbers, strings, bytes, lists and dicts"
            )

    def require_loadable(self, states: Mapping[str, Any]) -> None:
        """Only a module is known to take nothing but a state like its own."""
        if set(states) != set(self._objects):
            raise MismatchError(f"shared_state has {self.names}, and the state {list(states)}")
        for name, state in from_portable(states).items():
            if isinstance(module := self._objects[name], torch.nn.Module):
                ours, theirs = _shapes(module.state_dict()), _shapes(state)
                if odd := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
                    raise MismatchError(
                        f"this peer's shared_state[{name!r}] differs from the one to be loaded in "
                        f"{list_names(odd)}"
                    )

    def load(self, states: Mapping[str, Any]) -> None:
        for name, each in self._objects.items():
            each.load_state_dict(_placed_like(each.state_dict(), from_portable(states[name])))
        self._marks = None

    def note_end_of_step(self, step: int) -> None:
        if self._objects and not self._has_warned:
            self._marks = step, self._slices(step)

    def warn_if_changed(self) -> None:
        """Call it before `on_step`."""
        if self._marks is not None:
            (step, marks), self._marks = self._marks, None
            if changed := [n for n, each in self._slices(step).items() if each != marks[n]]:
                self._has_warned = True
                logger.warning(
                    "%s of shared_state changed outside `on_step`, so it may now differ between "
                    "peers; change it only there",
                    list_names(changed),
                )

    def _slices(self, turn: int) -> dict[str, bytes]:
        """Each covers the plain values, and a slice of each tensor."""
        marks = {}
        for name, state in to_portable(self.state()).items():
            tensors = {str(at): each for at, each in enumerate(tensors_in(state))}
            plain = map_leaves(state, lambda leaf: None if torch.is_tensor(leaf) else leaf)
            marks[name] = digest_of_tree([plain, fingerprints(tensors, turn=turn)])
        return marks


def _shapes(state: object) -> dict[str, object]:
    entries = state.items() if isinstance(state, dict) else ()
    return {key: getattr(each, "shape", "no tensor") for key, each in entries}


def _placed_like(ours: Any, theirs: Any) -> Any:
    """An object may keep the tensors that it is given, so each goes to where ours is."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return {key: _placed_like(ours.get(key), each) for key, each in theirs.items()}
    if isinstance(theirs, list | tuple) and isinstance(ours, list | tuple):
        known = dict(enumerate(ours))
        return type(theirs)(_placed_like(known.get(at), each) for at, each in enumerate(theirs))
    if isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor):
        return spread_like(ours, theirs) if is_sharded(ours) else theirs.to(ours.device)
    return theirs
