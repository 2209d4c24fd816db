"""Measures gradients as the inner optimizer sees them, for the estimate of their noise."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import spread_like
from peergrad.optim._state._tree import at_least_float32
from peergrad.optim._strategies._gradients import total_norm
from peergrad.utils.goodput import Norms

logger = logging.getLogger("peergrad.optim")

SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
# A second moment is floored at this part of its tensor's mean. Otherwise the first gradient of a
# rare embedding would be divided by almost nothing, and drown all the others.
MOMENT_FLOOR = 0.01
# Until then the moments are missing or rough, and norms cannot be compared with later ones.
SETTLING_STEPS = 5


class NoiseMeter:
    def __init__(self, replica: Replica, ranks: Ranks) -> None:
        self._replica = replica
        self._ranks = ranks
        self._has_warned = False
        self._scales: dict[int, torch.Tensor] | None = None
        self.clear()

    def add(self, gradients: Mapping[int, torch.Tensor], samples: int, scale: float) -> None:
        """One micro-batch's gradients, of a loss times `scale`."""
        self._weighted_square_norms += samples * self.square_norm(gradients) / scale**2
        self._samples += samples
        self._pieces += 1

    def take(self, means: Mapping[int, torch.Tensor]) -> Norms | None:
        """Of the micro-batches since it was last taken, whose mean gradients these are."""
        norms = None
        if self._pieces and self._has_settled() and self._do_ranks_agree():
            of_one_piece = self._weighted_square_norms / self._samples
            norms = Norms(
                batch_size=self._samples,
                pieces=self._pieces,
                weighted_square_norms=self._weighted_square_norms,
                mean_square_norm=self.square_norm(means) if self._pieces > 1 else of_one_piece,
            )
        self.clear()
        return norms

    def clear(self) -> None:
        self._weighted_square_norms, self._samples, self._pieces = 0.0, 0, 0

    def forget_scales(self) -> None:
        """Call it when the optimizer's state has changed."""
        self._scales = None

    @torch.no_grad()
    def square_norm(self, gradients: Mapping[int, torch.Tensor]) -> float:
        """They may be whole or sharded, and on any device."""
        norm = total_norm(self._scaled(gradients))
        return norm * norm

    def _has_settled(self) -> bool:
        optimizer = self._replica.optimizer
        if not (states := list(filter(None, optimizer.state.values()))):
            return "eps" not in optimizer.defaults
        steps = [s.get("step", math.inf) for s in states if not s.keys().isdisjoint(SECOND_MOMENTS)]
        return not steps or any(each >= SETTLING_STEPS for each in steps)

    def _do_ranks_agree(self) -> bool:
        if self._ranks.count == 1:
            return True
        ours = self._weighted_square_norms
        is_odd = (
            math.isfinite(first := self._ranks.share(ours)) and abs(ours - first) > 1e-3 * first
        )
        [odd_ranks] = self._ranks.add_up([is_odd])
        if odd_ranks and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "our ranks hold different gradients, as under no_sync(), so Adaptive cannot "
                "measure their noise"
            )
        return not odd_ranks

    def _scaled(self, gradients: Mapping[int, torch.Tensor]) -> Iterator[torch.Tensor]:
        """One at a time, since each is a copy."""
        if self._scales is None:
            self._scales = dict(self._find_scales())
        for index, gradient in gradients.items():
            gradient = gradient.to(at_least_float32(gradient.dtype))
            if not self._scales:
                yield gradient
            elif (scale := self._scales.get(index)) is not None:
                yield spread_like(scale, gradient).to(scale.device) * scale

    def _find_scales(self) -> Iterator[tuple[int, torch.Tensor]]:
        """What an optimizer like Adam multiplies each gradient by. A few bits of it are enough."""
        optimizer = self._replica.optimizer
        groups = (group for group in optimizer.param_groups for _ in group["params"])
        pairs = zip(self._replica.parameters, groups, strict=True)
        for index, (parameter, group) in enumerate(pairs):
            moment = _second_moment(optimizer.state.get(parameter, {}), group)
            if moment is not None and moment.shape == parameter.shape and parameter.requires_grad:
                scale = moment.add_(MOMENT_FLOOR * moment.mean()).rsqrt_().nan_to_num_(0, 0, 0)
                yield index, scale.to(parameter.device, torch.bfloat16)


def _second_moment(state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor | None:
    """A new tensor, with no bias toward its start at zero."""
    moment = next((state[key] for key in SECOND_MOMENTS if key in state), None)
    if not (isinstance(moment, torch.Tensor) and moment.is_floating_point()):
        return None
    decay = float(group["betas"][1] if "betas" in group else group.get("alpha", 0))
    bias = decay ** float(state["step"]) if state.get("step") else 0
    return moment.to(at_least_float32(moment.dtype)) / (1 - bias)
