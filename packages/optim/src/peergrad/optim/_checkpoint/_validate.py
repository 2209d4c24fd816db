"""Checks that the optimizer and scheduler of an edited checkpoint can stand in for ours.

torch loads almost anything, and fails at the next step, when the state that worked is gone.
"""

from typing import Any

import torch

from peergrad.optim._state._hyperparameters import shared_settings
from peergrad.optim._state._state import State
from peergrad.utils import MismatchError

# Only some versions of torch have these, and each does without them in a state that it loads.
_OPTIONAL_KEYS = "verbose", "_is_initial", "decoupled_weight_decay"


def require_fit(saved: State, ours: State) -> None:
    """They must be of one model."""
    groups = [list(map(shared_settings, s["optimizer"]["param_groups"])) for s in (saved, ours)]
    count = min(map(len, groups))  # A run may add groups, and the schedule then grows too.
    _require_like(groups[0][:count], groups[1][:count], "param_groups")
    if len(groups[0]) == len(groups[1]):
        _require_like(saved["scheduler"], ours["scheduler"], "scheduler")
    are_stock = all(hasattr(torch.optim, n) for n in ours["kinds"]["optimizer"].split(" and "))
    for index, (name, weight) in enumerate(saved["weights"].items()):
        moments, our_moments = (each["optimizer"]["state"].get(index) for each in (saved, ours))
        if moments and our_moments:
            _require_like(moments, our_moments, f"the optimizer's state of {name}")
        elif moments and are_stock:
            _require_shaped_like(moments, weight, name)


def _require_like(saved: Any, ours: Any, name: str) -> None:
    if _sort_of(saved) != _sort_of(ours):
        raise MismatchError(f"in the checkpoint, {name} is {_sort_of(saved)}, not {_sort_of(ours)}")
    if isinstance(ours, dict):
        for key in ours:
            if key in saved:
                _require_like(saved[key], ours[key], f"{name}[{key!r}]")
            elif key not in _OPTIONAL_KEYS:
                raise MismatchError(f"in the checkpoint, {name} lacks {key!r}")
    elif isinstance(ours, list | tuple):
        for index, item in enumerate(ours):
            _require_like(saved[index], item, f"{name}[{index}]")


def _require_shaped_like(moments: dict[str, Any], weight: torch.Tensor, name: str) -> None:
    """All that torch's own optimizers keep is a number, or broadcasts to its weight."""
    for key, value in moments.items():
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            sizes = zip(value.shape, weight.shape, strict=False)
            if value.dim() != weight.dim() or any(size not in (1, full) for size, full in sizes):
                raise MismatchError(
                    f"in the checkpoint, the optimizer's {key} of {name} is {_sort_of(value)}, "
                    f"and the weight {_sort_of(weight)}"
                )


def _sort_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a number" if not value.dim() else f"a tensor of {list(value.shape)}"
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if isinstance(value, dict):
        return "a dict"
    return "None" if value is None else f"a {type(value).__name__}"
