"""Checks the arguments that the two loaders have in common."""

from collections.abc import Mapping
from typing import Any

from peergrad.optim._api._optimizer import Optimizer
from peergrad.utils import UsageError


def require_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"optimizer must be a peergrad Optimizer, not {type(optimizer).__name__}")
    return optimizer


def without_fixed_options(
    loader: str, options: Mapping[str, Any], fixed: Mapping[str, object]
) -> dict[str, Any]:
    """Raises if one of those has another value than the loader gives it."""
    for name, value in fixed.items():
        if options.get(name, value) is not value:
            raise UsageError(f"{loader} sets {name} by itself")
    return {name: each for name, each in options.items() if name not in fixed}
