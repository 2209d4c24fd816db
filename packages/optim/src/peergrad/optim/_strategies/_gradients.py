"""This peer's gradients: their mean over several batches, and their norm."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch.nn.utils import get_total_norm

from peergrad.optim._ranks import Ranks
from peergrad.optim._shards import gather, is_sharded
from peergrad.optim._tree import at_least_float32


class MeanGradient:
    """A running mean, so that it can be averaged in place and one batch passes through exactly."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._means: dict[int, torch.Tensor] = {}
        """Of the parameters that any batch has given a gradient."""

    @property
    def means(self) -> Mapping[int, torch.Tensor]:
        return self._means

    @torch.no_grad()
    def add(self, fraction: float, scale: float) -> None:
        """Gives the parameters' gradients, over `scale`, this part of the mean. None is zero."""
        gradients = own_gradients(self._parameters)
        for index in range(len(self._parameters)):
            mean = self._means.get(index)
            if (gradient := gradients.pop(index, None)) is None:
                if mean is not None:
                    mean.mul_(1 - fraction)
                continue
            gradient = gradient.to(at_least_float32(gradient.dtype))
            gradient = gradient if scale == 1 else gradient / scale
            if mean is None:
                mean = self._means[index] = gradient.clone(memory_format=torch.contiguous_format)
                if fraction < 1:
                    mean.mul_(fraction)
            else:
                mean.lerp_(gradient, fraction)

    def take(self, indices: Sequence[int], ranks: Ranks) -> tuple[list[torch.Tensor], list[bool]]:
        """Hands over these parameters' means, whole and on the CPU, and whether each was used."""
        means = self._means
        self.clear()
        used = [count > 0 for count in ranks.add_up([index in means for index in indices])]
        wholes = []
        for index, is_used in zip(indices, used, strict=True):
            parameter = self._parameters[index]
            if (mean := means.pop(index, None)) is None:
                dtype = at_least_float32(parameter.dtype)
                mean = torch.zeros_like(parameter, dtype=dtype).contiguous()
            wholes.append(gather(mean).cpu())
            # DDP has done this too, unless its batches ran under `no_sync`.
            if is_used and not is_sharded(mean):
                ranks.average(wholes[-1])
        return wholes, used

    def clear(self) -> None:
        self._means = {}


def own_gradients(parameters: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By index, and dense. A frozen parameter may still hold one from before."""
    return {
        index: parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
        for index, parameter in enumerate(parameters)
        if parameter.grad is not None and parameter.requires_grad
    }


def total_norm(gradients: Iterable[torch.Tensor]) -> float:
    """On their devices, and over all their shards. In fp16 it would overflow before they do."""
    norms = [torch.linalg.vector_norm(g, dtype=at_least_float32(g.dtype)) for g in gradients]
    kinds = ([each for each in norms if is_sharded(each) is kind] for kind in (True, False))
    return math.hypot(*(gather(get_total_norm(each)).item() for each in kinds if each))


def clipping_factor(gradients: Iterable[torch.Tensor], max_norm: float) -> float:
    """What `clip_grad_norm_` would multiply by, made not to depend on the number of threads."""
    # In pieces, since the wider dtype costs a copy.
    pieces = (piece for each in gradients for piece in torch.split(each.reshape(-1), 2**20))
    norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]
    norm = math.hypot(*(each.item() for each in norms))
    # The order of a sum changes its last bits. Rounding to fp32 all but always hides them.
    return float(np.float32(min(max_norm / (norm + 1e-6), 1)))
