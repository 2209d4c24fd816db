"""Names the parts of a model's state as they are without DDP and `torch.compile`."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

EXTRA_STATE = "_extra_state"


def is_extra_state(name: str) -> bool:
    """Tells whether it names what a module's `get_extra_state` gives."""
    return name.rpartition(".")[2] == EXTRA_STATE


def named_values(model: torch.nn.Module | None) -> dict[str, Any]:
    """Returns the very parameters, buffers and extra states that its `state_dict()` holds."""
    if model is None:
        return {}
    plain = plain_naming(model)
    return {
        plain(name): each
        for name, each in model.state_dict(keep_vars=True).items()
        if isinstance(each, torch.Tensor) or is_extra_state(name)
    }


def plain_naming(model: torch.nn.Module) -> Callable[[str], str]:
    """Returns the function that takes the wrappers out of a name in this model."""
    # Only by its owner's type can a wrapper's `module` be told from one of the user's own.
    wrapped = {
        f"{path}.module".removeprefix(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, DistributedDataParallel | DataParallel)
    }

    def plain(name: str) -> str:
        parts = name.split(".")
        return ".".join(
            part
            for count, part in enumerate(parts, start=1)
            if part != "_orig_mod" and ".".join(parts[:count]) not in wrapped
        )

    return plain


def list_names(names: Collection[str]) -> str:
    """Returns the first few, for a message."""
    first, more = list(names)[:3], len(names) - 3
    return ", ".join(first) + f" and {more:,} more" * (more > 0)
