"""The mean gradient over this peer's batches since the last step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from peergrad.utils import ProtocolError


class MeanGradient:
    """A running mean, so that it can be averaged in place and one batch passes through exactly."""

    def __init__(self) -> None:
        self._means: dict[torch.Tensor, torch.Tensor] = {}
        self._used: set[torch.Tensor] = set()
        self.samples = 0

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self._means.values())

    def covers(self, parameters: Sequence[torch.Tensor]) -> bytes:
        """A byte for each of `parameters`: whether `tensors` has its mean."""
        return bytes(parameter in self._means for parameter in parameters)

    def used_mask(self) -> bytes:
        """A bit for each tensor: whether any batch gave it a gradient."""
        return np.packbits([parameter in self._used for parameter in self._means]).tobytes()

    @torch.no_grad()
    def add(self, parameters: Sequence[torch.Tensor], samples: int) -> None:
        """Adds the parameters' gradients, a mean over `samples`. A missing one is zero."""
        if self.samples == 0:
            self._track([parameter for parameter in parameters if parameter.requires_grad])
        fraction = samples / (self.samples + samples)
        for parameter, mean in self._means.items():
            if parameter.grad is None:
                mean.zero_() if self.samples == 0 else mean.mul_(1 - fraction)
                continue
            self._used.add(parameter)
            gradient = parameter.grad.to_dense().to(mean.dtype)
            mean.copy_(gradient) if self.samples == 0 else mean.lerp_(gradient, fraction)
        self.samples += samples

    def clear(self) -> None:
        self.samples = 0
        self._used.clear()

    @contextmanager
    def in_place_of_grads(
        self, parameters: Sequence[torch.Tensor], masks: Iterable[object]
    ) -> Iterator[None]:
        """Sets `.grad` to the mean, or to None for a parameter that is in nobody's mask."""
        used = np.zeros(-(-len(self._means) // 8), dtype=np.uint8)
        for mask in masks:
            if not isinstance(mask, bytes) or len(mask) != len(used):
                raise ProtocolError("a member sent a malformed list of the parameters that it used")
            used |= np.frombuffer(mask, dtype=np.uint8)
        bits = dict(zip(self._means, np.unpackbits(used), strict=False))
        own_grads = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                is_used = bits.get(parameter)
                parameter.grad = self._means[parameter].to(parameter.dtype) if is_used else None
            yield
        finally:
            for parameter, grad in zip(parameters, own_grads, strict=True):
                parameter.grad = grad

    def _track(self, parameters: Sequence[torch.Tensor]) -> None:
        def mean_of(parameter: torch.Tensor) -> torch.Tensor:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            held = self._means.get(parameter)
            if held is not None and (held.dtype, held.device) == (dtype, parameter.device):
                return held
            return torch.empty_like(parameter, dtype=dtype)

        self._means = {parameter: mean_of(parameter) for parameter in parameters}
