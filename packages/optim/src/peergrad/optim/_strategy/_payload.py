"""The tensors of a round: what a strategy hands over, and how their means are kept."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from peergrad.averaging import Codec, ErrorFeedback, Lossless, RoundResult
from peergrad.optim._state._tree import Layout, make_layout

LOSSLESS = Lossless()


@dataclass(frozen=True)
class Slot:
    """One tensor's place in a round.

    With a lossy codec its mean is kept as the payloads that travelled, one to a row. So replaying
    a round costs no more traffic than taking part in it.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    codec: Codec = LOSSLESS

    @property
    def is_lossy(self) -> bool:
        return not isinstance(self.codec, Lossless)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device="cpu")

    def kept_layout(self, contributors: int) -> Layout:
        if not self.is_lossy:
            return make_layout(self.dtype, self.shape)
        rows = contributors if self.codec.is_sparse else 1
        return make_layout(torch.uint8, (rows, self.codec.payload_bytes(self.shape, self.dtype)))

    def kept_bytes(self, contributors: int) -> int:
        size = math.prod(self.kept_layout(contributors)[1])
        return size if self.is_lossy else size * self.dtype.itemsize

    def mean_of(self, kept: torch.Tensor, weights: Sequence[float]) -> torch.Tensor:
        """`weights` are the contributors', in the order of their ids."""
        if not self.is_lossy:
            return kept
        weights = weights if self.codec.is_sparse else [1.0]
        return self.codec.decode_mean(list(kept), weights, self.shape, self.dtype)


class Sketch(ABC):
    """An exchange ahead of a round, on which the round's tensors depend. It changes no state.

    Only the first rank uses it, on any thread. If the round falls through, it is drawn again.
    """

    @property
    @abstractmethod
    def dense_bytes(self) -> int:
        """Of the tensors that it is drawn from."""

    @abstractmethod
    def draw(self) -> list[torch.Tensor]:
        """New tensors to average."""

    @abstractmethod
    def follow(self, means: list[torch.Tensor]) -> None:
        """Fills the round's tensors in."""

    @abstractmethod
    def conclude(self, *, was_counted: bool) -> list[torch.Tensor]:
        """When the round has committed. What it returns takes the first slots."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Cargo:
    tensors: list[torch.Tensor]
    """Whole, and on the CPU. The round overwrites them."""
    slots: list[Slot]
    feedback: ErrorFeedback | None = None
    sketch: Sketch | None = None
    note: Any = None
    """For the other members."""

    @property
    def dense_bytes(self) -> int:
        """What it takes a pass over to prepare."""
        sketched = 0 if self.sketch is None else self.sketch.dense_bytes
        return sketched + sum(tensor.nbytes for tensor in self.tensors)

    def conclude(self, result: RoundResult, *, was_counted: bool) -> list[torch.Tensor]:
        """What to keep of the committed round, for each slot."""
        kept = [] if self.sketch is None else self.sketch.conclude(was_counted=was_counted)
        for index, tensor in enumerate(self.tensors):
            match result.payloads.get(index):
                case None:
                    kept.append(tensor)
                case [payload]:
                    kept.append(payload[None])
                case payloads:
                    kept.append(torch.stack(list(payloads)))
        return kept
