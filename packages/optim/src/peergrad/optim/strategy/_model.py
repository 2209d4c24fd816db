"""Defines what a strategy may know of the model. It can change nothing through this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging import Codec, CodecChoice, Lossless

_LOSSLESS = Lossless()


@dataclass(frozen=True)
class TensorSpec:
    """A spec says how one tensor of a collective looks, and how it travels."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """It is a floating-point type, as a mean needs. To send fewer bits, choose a codec."""
    codec: Codec = _LOSSLESS
    error_feedback: bool = False
    """What the codec drops from our values is added to the next round's of these parameters. It
    is dropped if that round plans other shapes."""
    like: int | None = None
    """It belongs to this parameter. Under `manages_memory`, its mean in the last collective then
    arrives on the device where that is stepped, and any other mean on the CPU."""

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
    device: torch.device
    """The tensors that an algorithm is given are there, so make any of your own there too."""
    optimizer_types: Sequence[type[torch.optim.Optimizer]]
    """These are the classes of the inner optimizers."""

    @abstractmethod
    def specs(
        self,
        choice: str | CodecChoice,
        role: str,
        *,
        suffix: str = "",
        error_feedback: bool = False,
    ) -> list[TensorSpec]:
        """Returns a spec like each parameter, with the codec for its role and its name + `suffix`.

        The role is any word for `ByRole` to go by, such as `"gradient"` or `"parameter"`.
        Call it as the algorithm starts. The peers of a run must then agree on these codecs.
        """

    @abstractmethod
    def device_of(self, index: int) -> torch.device:
        """Returns where a parameter is stepped. Only `manages_memory` needs this and `place`."""

    @abstractmethod
    def place(self, index: int, tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        """Takes a tensor of a parameter's shape to that device, and under FSDP2 keeps our shard.

        Placed tensors may be combined element by element, and be updates.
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
