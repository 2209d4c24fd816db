"""What travels in a round, in lanes that follow each other on each stream.

In a reduced lane, each member gets everyone's values for its share, and returns their mean. In a
gathered lane, each contributor gives everyone its whole payload.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from peergrad.averaging._codecs._codec import decode_records, encode_records
from peergrad.averaging._coding import Bundle
from peergrad.averaging._group import Group
from peergrad.averaging._maximum import maximum
from peergrad.averaging._mean import WeightedMean
from peergrad.averaging._plan import MAX_CHUNK_BYTES, plan_chunks, plan_records
from peergrad.averaging._tensors import Chunk, Source, Staging, empty, is_finite
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError


class StagingAreas:
    """Of the lanes with no codec. They are kept between rounds."""

    def __init__(self) -> None:
        self.tensors = Staging([])
        self.buffers = Staging([])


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

    def __init__(self, group: Group, bundle: Bundle) -> None:
        self.source = Source(list(bundle.payloads.values()))
        self.plan = plan_records(group, bundle.nbytes, bundle.record_bytes, bundle.codec.block_size)
        self.payload = empty(bundle.nbytes, torch.uint8)
        self._bundle = bundle

    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        return self.payload[chunk.start : chunk.stop]

    def check(self, staged: torch.Tensor) -> None:
        _check_records(self._bundle, staged)

    def reduce(
        self, parts: Sequence[torch.Tensor], mean: WeightedMean, staged: torch.Tensor
    ) -> int | None:
        codec, dtype, size = self._bundle.codec, self._bundle.dtype, self._bundle.record_bytes
        tables = [part.view(-1, size) for part in parts]
        for index, records in enumerate(tables):
            if not codec.are_finite(records, dtype):
                return index
        values = [decode_records(codec, records, dtype) for records in tables]
        if (bad := mean.compute(values, blocks := torch.empty_like(values[0]))) is None:
            staged.view(-1, size).copy_(encode_records(codec, blocks))
        return bad


class GatheredLane(Lane):
    def __init__(self, us: PeerId, bundle: Bundle, contributors: Sequence[PeerId]) -> None:
        self.payloads = {member: empty(bundle.nbytes, torch.uint8) for member in contributors}
        if us in self.payloads:
            torch.cat(list(bundle.payloads.values()), out=self.payloads[us])
        step = max(MAX_CHUNK_BYTES // bundle.record_bytes, 1) * bundle.record_bytes
        starts = range(0, bundle.nbytes, step)
        self.chunks = [Chunk(torch.uint8, at, min(at + step, bundle.nbytes)) for at in starts]
        self._bundle = bundle

    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        return self.payloads[member][chunk.start : chunk.stop]

    def check(self, staged: torch.Tensor) -> None:
        _check_records(self._bundle, staged)


def _check_records(bundle: Bundle, staged: torch.Tensor) -> None:
    if not bundle.codec.are_finite(staged.view(-1, bundle.record_bytes), bundle.dtype):
        raise ProtocolError("its payload stands for NaN or infinity")
