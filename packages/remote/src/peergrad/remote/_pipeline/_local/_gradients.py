"""Sums a stage's gradients over its micro-batches, and encodes them for its other replicas."""

from collections.abc import Collection, Sequence

import torch

from peergrad.averaging import (
    Codec,
    EncodedTensors,
    Lossless,
    RoundResult,
    TensorInfo,
    as_codec,
)
from peergrad.optim import ModelPart, Synchronous
from peergrad.utils import UsageError


class GradientSums:
    """Averaging leaves the sums as they are, so a plan that revises a broken one can add more."""

    def __init__(self, part: ModelPart, strategy: Synchronous) -> None:
        self._part = part
        self._like = [_like_sum_of(part.read(index)) for index in range(len(part.parameters))]
        self._codecs = [
            _codec_for(strategy, *each) for each in zip(part.names, self._like, strict=True)
        ]
        self._has_feedback = strategy.error_feedback
        self._errors: dict[int, torch.Tensor] = {}
        self._next_errors: dict[int, torch.Tensor] = {}
        self._in_grad: set[int] = set()
        """Autograd keeps these sums in the parameters' own `grad`, which takes no copy."""
        self.sums: dict[int, torch.Tensor] = {}

    def collect(self) -> bool:
        """Call it after each backward pass. It returns whether the sums are still finite."""
        for index, gradient in self._part.gradients().items():
            parameter, dtype = self._part.parameters[index], self._like[index].dtype
            if index not in self.sums and gradient is parameter.grad and gradient.dtype == dtype:
                self._in_grad.add(index)
            if index in self._in_grad:
                self.sums[index] = gradient
                continue
            if index in self.sums:
                self.sums[index] += gradient
            else:
                self.sums[index] = gradient.to(dtype)
            parameter.grad = None
        return self._part.are_finite(list(self.sums.values()))

    def clear(self) -> None:
        self.sums, self._next_errors, self._in_grad = {}, {}, set()
        self._part.module.zero_grad()

    def commit(self) -> None:
        self._errors |= self._next_errors
        self.clear()

    def encode(self, indices: Sequence[int], *, contributes: bool) -> EncodedTensors:
        encoded = EncodedTensors(
            [self._like[i] for i in indices], [self._codecs[i] for i in indices]
        )
        for index in indices if contributes else ():
            if (values := self.sums.get(index)) is None:
                device = self._part.parameters[index].device
                values = torch.zeros_like(self._like[index], device=device)
            if self._has_feedback and not isinstance(self._codecs[index], Lossless):
                values = (values + self._errors.get(index, 0)).contiguous()
                self._next_errors[index] = values
            encoded.add(values, leave_error=values is self._next_errors.get(index))
        encoded.finish()
        return encoded

    def decode(
        self, indices: Sequence[int], result: RoundResult, used: Collection[int]
    ) -> dict[int, torch.Tensor]:
        """Returns the sums over all the replicas, on the host, at the positions that any `used`."""
        count, totals = sum(weight > 0 for weight in result.weights.values()), {}
        for position, index in enumerate(indices):
            if position in used:
                payloads, like, codec = (
                    result.payloads[position],
                    self._like[index],
                    self._codecs[index],
                )
                mean = payloads[0]
                if not isinstance(codec, Lossless):
                    mean = codec.decode_mean(payloads, [1] * len(payloads), like.shape, like.dtype)
                totals[index] = mean.mul_(count)
        return totals


def _like_sum_of(weight: torch.Tensor) -> torch.Tensor:
    """A sum in half precision would lose the later micro-batches of a large step."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return torch.empty(weight.shape, dtype=dtype, device="meta")


def _codec_for(strategy: Synchronous, name: str, like: torch.Tensor) -> Codec:
    info = TensorInfo(name=name, role="gradient", shape=tuple(like.shape), dtype=like.dtype)
    if not isinstance(codec := as_codec(strategy.codec).codec_for(info), Codec):
        raise UsageError(f"{strategy.codec!r}.codec_for must return a Codec, not {codec!r:.80}")
    return codec
