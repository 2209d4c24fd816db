"""Shows the model to a strategy."""

import logging
import math
from collections.abc import Mapping

import torch

from peergrad.averaging import Codec, CodecChoice, Device, TensorInfo, as_codec
from peergrad.optim._replica._combined import members_of
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._tree import as_real, at_least_float32
from peergrad.optim.strategy import ModelView, ParameterInfo, TensorSpec
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.optim")


class ReplicaView(ModelView):
    """This view makes a replica, however it is split over ranks, look like one plain model."""

    def __init__(self, replica: Replica, ranks: Ranks, device: torch.device | None = None) -> None:
        self._replica, self._norms = replica, replica.norms
        self._ranks = ranks
        self._has_warned = False
        self.device = device or _device_for(replica)
        self.optimizer_types = list(map(type, members_of(replica.optimizer)))
        # The replica's first weights are its parameters.
        self.parameters = [
            ParameterInfo(
                name=name,
                shape=tuple(parameter.shape),
                dtype=at_least_float32(parameter.dtype),
                is_trainable=replica.weights[name].requires_grad,
            )
            for name, parameter in zip(
                replica.weights, map(as_real, replica.parameters), strict=False
            )
        ]
        self.codecs: list[list[Codec]] = [[] for _ in self.parameters]
        """`specs` has chosen these for each parameter."""

    def specs(
        self,
        choice: str | CodecChoice,
        role: str,
        *,
        suffix: str = "",
        error_feedback: bool = False,
    ) -> list[TensorSpec]:
        specs, choice = [], as_codec(choice)
        for index, (each, codecs) in enumerate(zip(self.parameters, self.codecs, strict=True)):
            info = TensorInfo(
                name=each.name + suffix, role=role, shape=each.shape, dtype=each.dtype
            )
            if not isinstance(codec := choice.codec_for(info), Codec):
                raise UsageError(f"{choice!r}.codec_for must return a Codec, not {codec!r:.80}")
            codecs.append(codec)
            specs.append(TensorSpec(each.shape, each.dtype, codec, error_feedback, like=index))
        return specs

    def place(self, index: int, tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        return self._replica.place(index, tensor, copy=copy)

    def device_of(self, index: int) -> torch.device:
        return self._replica.device_of(index)

    def norm(self, gradients: Mapping[int, torch.Tensor]) -> torch.Tensor:
        return self._norms.norm(gradients)

    def is_comparable(self, square_norms: float) -> bool:
        return self._norms.has_settled() and self._do_ranks_agree(square_norms)

    def _do_ranks_agree(self, ours: float) -> bool:
        first = self._ranks.broadcast(ours)
        is_odd = math.isfinite(first) and abs(ours - first) > 1e-3 * first
        [odd_ranks] = self._ranks.add_up([is_odd])
        if odd_ranks and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "our ranks hold different gradients, as under no_sync(), so Adaptive cannot "
                "measure their noise"
            )
        return not odd_ranks


def _device_for(replica: Replica) -> torch.device:
    """It needs room for whole tensors of all the parameters, and any thread may have to use it."""
    first, *others = {replica.device_of(index) for index in range(len(replica.parameters))}
    suits = not (others or replica.is_sharded or Device.of(first).is_single_threaded)
    return first if suits else torch.device("cpu")
