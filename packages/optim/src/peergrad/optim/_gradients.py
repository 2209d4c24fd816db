"""The mean gradient over this peer's batches since the last step."""

import math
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
    def add(self, parameters: Sequence[torch.Tensor], samples: int, scale: float) -> None:
        """Adds the parameters' gradients, `scale` times a mean over `samples`. None is zero."""
        self.cover(parameters)
        fraction = samples / (self.samples + samples)
        for parameter, mean in self._means.items():
            if parameter.grad is None:
                mean.zero_() if self.samples == 0 else mean.mul_(1 - fraction)
                continue
            self._used.add(parameter)
            gradient = parameter.grad.to_dense().to(mean.dtype)
            gradient = gradient if scale == 1 else gradient / scale
            mean.copy_(gradient) if self.samples == 0 else mean.lerp_(gradient, fraction)
        self.samples += samples

    @torch.no_grad()
    def clip(self, max_norm: float) -> None:
        """As `clip_grad_norm_`, but made not to depend on the number of threads."""
        # In pieces, since the wider dtype costs a copy.
        pieces = (piece for mean in self.tensors for piece in torch.split(mean.reshape(-1), 2**20))
        norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]
        norm = math.hypot(*(each.item() for each in norms))
        # The order of a sum changes its last bits. Rounding to fp32 all but always hides them.
        if (factor := float(np.float32(min(max_norm / (norm + 1e-6), 1)))) < 1:
            for mean in self._means.values():
                mean.mul_(factor)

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

    def cover(self, parameters: Sequence[torch.Tensor]) -> None:
        """Makes room for those that are trainable now, unless a step's batches have begun."""

        def mean_of(parameter: torch.Tensor) -> torch.Tensor:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            held = self._means.get(parameter)
            if held is not None and (held.dtype, held.device) == (dtype, parameter.device):
                return held
            return torch.empty_like(parameter, dtype=dtype)

        if self.samples == 0:
            self._means = {each: mean_of(each) for each in parameters if each.requires_grad}
