"""What travels in a round, in lanes that follow each other on each stream.

In a reduced lane, each member gets everyone's values for its share, and returns their mean. In a
gathered lane, each contributor gives everyone its whole payload.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from peergrad.averaging._allreduce._plan import MAX_CHUNK_BYTES, plan_chunks, plan_records
from peergrad.averaging._codecs._buckets import Bundle
from peergrad.averaging._group._group import Group
from peergrad.averaging._tensors._maximum import maximum
from peergrad.averaging._tensors._mean import WeightedMean
from peergrad.averaging._tensors._tensors import Chunk, Source, SpareRuns, Staging, empty, is_finite
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError


class StagingAreas:
    """They are kept between rounds."""

    def __init__(self) -> None:
        self.tensors = Staging([])
        """Those that travel as they are."""
        self.decoded = Staging([])
        """Those that are decoded, but not in place, once the round has committed."""
        self.buffers = Staging([])
        self.runs = SpareRuns()


class Lane(ABC):
    @abstractmethod
    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        """Where a chunk that `member` sends to everyone is kept until the commit."""

    @abstractmethod
    def check(self, staged: torch.Tensor) -> None:
        """Raises `ProtocolError` for what no sound member sends."""


class ReducedLane(Lane):
    source: Source
    plan: Mapping[PeerId, list[Chunk]]
    is_clipped = True

    @abstractmethod
    def reduce(
        self, parts: Sequence[torch.Tensor], mean: WeightedMean, staged: torch.Tensor
    ) -> int | None:
        """Writes to `staged`, or returns the index of a part that is not finite."""


class PlainLane(ReducedLane):
    def __init__(self, group: Group, source: Source, staging: Staging, *, is_clipped: bool) -> None:
        self.source, self.is_clipped = source, is_clipped
        self.plan = plan_chunks(group, staging.counts)
        self._staging = staging

    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        return self._staging.view(chunk)

    def check(self, staged: torch.Tensor) -> None:
        if staged.is_floating_point() and not is_finite(staged):
            raise ProtocolError("its mean holds NaN or infinity")
        if staged.dtype == torch.bool and staged.view(torch.uint8).max() > 1:
            raise ProtocolError("its maximum holds bools that are neither 0 nor 1")

    def reduce(
        self, parts: Sequence[torch.Tensor], mean: WeightedMean, staged: torch.Tensor
    ) -> int | None:
        if staged.is_floating_point():
            return mean.compute(parts, staged)
        maximum(parts, staged)
        return None


class EncodedLane(ReducedLane):
    """The owner of a chunk encodes its mean once. Everyone decodes those bytes, and so does it."""

    def __init__(
        self, group: Group, bundle: Bundle, ours: torch.Tensor | None, spare: SpareRuns
    ) -> None:
        self._form = form = bundle.form
        self.source = Source([] if ours is None else [ours])
        self.plan = plan_records(group, bundle.nbytes, form.record_bytes, form.block_size)
        self.run = spare.take(bundle.nbytes)

    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        return self.run[chunk.start : chunk.stop]

    def check(self, staged: torch.Tensor) -> None:
        self._form.require_finite(staged)

    def reduce(
        self, parts: Sequence[torch.Tensor], mean: WeightedMean, staged: torch.Tensor
    ) -> int | None:
        return self._form.encode_mean(parts, mean, staged)


class GatheredLane(Lane):
    def __init__(
        self, bundle: Bundle, contributors: Sequence[PeerId], us: PeerId, ours: torch.Tensor | None
    ) -> None:
        self._form, size = bundle.form, bundle.nbytes
        self.runs = {
            member: ours if member == us and ours is not None else empty(size, torch.uint8)
            for member in sorted(contributors)
        }
        step = max(MAX_CHUNK_BYTES // self._form.record_bytes, 1) * self._form.record_bytes
        self.chunks = [Chunk(torch.uint8, at, min(at + step, size)) for at in range(0, size, step)]

    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        return self.runs[member][chunk.start : chunk.stop]

    def check(self, staged: torch.Tensor) -> None:
        self._form.require_finite(staged)
