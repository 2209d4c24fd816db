"""Watches the model's parameters that the inner optimizer lacks. No round carries them."""

from collections.abc import Mapping

import torch

from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._state._shards import local_part
from peergrad.utils import UsageError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class OutsideParameters:
    """They may require gradients, as a linear probe's backbone often does, but may not train."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._checksums: dict[str, int] = {}
        self.accept()

    def accept(self) -> None:
        """Takes their present values for the run's."""
        self._checksums = self._measure()

    def require_unchanged(self, ranks: Ranks) -> None:
        checksums = self._measure()
        self._checksums = checksums | self._checksums  # Some may have been unfrozen since.
        if not checksums:
            return
        counts = ranks.add_up([each != self._checksums[name] for name, each in checksums.items()])
        if changed := [name for name, count in zip(checksums, counts, strict=True) if count]:
            names = ", ".join(changed[:3]) + f" and {len(changed) - 3} more" * (len(changed) > 3)
            raise UsageError(
                f"parameters that the inner optimizer lacks have changed, so peers would drift "
                f"apart: {names}; give them to the inner optimizer, or pass as `model` only the "
                "part that it trains"
            )

    def _measure(self) -> dict[str, int]:
        """One that has ever been trainable stays watched, as a GAN freezes its parts in turn."""
        sums = {
            name: _checksum(parameter)
            for name, parameter in self._parameters.items()
            if parameter.requires_grad or parameter.grad is not None or name in self._checksums
        }
        return {name: int(each) for name, each in sums.items()}


@torch.no_grad()
def _checksum(parameter: torch.Tensor) -> torch.Tensor:
    """Returns a sum of integers that wraps, which is the same in any order and on any device."""
    dtype = _INTEGERS.get(parameter.dtype.itemsize, torch.int64)
    return local_part(parameter).detach().reshape(-1).view(dtype).sum(dtype=dtype)
