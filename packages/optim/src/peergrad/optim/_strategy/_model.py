"""Defines what a strategy may know of the model. It can change nothing through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging import Codec, CodecChoice, Lossless

LOSSLESS = Lossless()


@dataclass(frozen=True)
class TensorSpec:
    """A spec says how one tensor of a collective looks, and how it travels."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """It is a floating-point type, as a mean needs. To send fewer bits, choose a codec."""
    codec: Codec = LOSSLESS
    error_feedback: bool = False
    """What the codec drops from our values is added to the next round's of these parameters."""
    like: int | None = None
    """It is like this parameter. In the last collective, its mean then arrives on the device where
    that is stepped. Any other mean arrives on the CPU."""

    @property
    def is_lossy(self) -> bool:
        return not isinstance(self.codec, Lossless)


@dataclass(frozen=True, kw_only=True)
class ParameterInfo:
    """This describes one parameter of the inner optimizer."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """Its gradients and updates have this dtype, which is float32 or wider."""
    is_trainable: bool
    """It was so at the start. Each `StepSpec` says which parameters are trained then."""


class ModelView(ABC):
    """A strategy sees the model through this. Everywhere, an index stands for a parameter."""

    parameters: Sequence[ParameterInfo]
    optimizer_types: Sequence[type[torch.optim.Optimizer]]

    @abstractmethod
    def specs(
        self, choice: CodecChoice, role: str, *, suffix: str = "", error_feedback: bool = False
    ) -> list[TensorSpec]:
        """Returns a spec like each parameter, with the codec for its role and its name + `suffix`.

        Call it from `Strategy.start`. The peers of a run must then agree on each of these codecs.
        """

    @abstractmethod
    def device_of(self, index: int) -> torch.device:
        """Returns where a parameter is stepped."""

    @abstractmethod
    def place(self, index: int, tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        """Takes a tensor of a parameter's shape to that device, and under FSDP2 keeps our shard.

        Place all that you keep. Placed tensors may be combined element by element, and be updates.
        """

    @abstractmethod
    def norm(self, gradients: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Measures gradients as the inner optimizer sees them, so after Adam's scaling.

        The number may be on a device, so reading it waits for that.
        """

    @abstractmethod
    def is_comparable(self, square_norms: float) -> bool:
        """Returns whether this sum over our batches can be compared with other peers' and steps'.

        It cannot, for example, while the inner optimizer's moments are still settling.
        """

    def fits(
        self, tensors: object, has_shape: Callable[[torch.Size, tuple[int, ...]], bool]
    ) -> bool:
        """Returns whether `tensors` is a dict with a tensor of state for some of the parameters.

        `has_shape` is given the shape of a tensor and that of its parameter.
        """
        return isinstance(tensors, dict) and all(
            type(index) is int
            and index in range(len(self.parameters))
            and isinstance(tensor, torch.Tensor)
            and tensor.dtype == self.parameters[index].dtype
            and has_shape(tensor.shape, self.parameters[index].shape)
            for index, tensor in tensors.items()
        )
