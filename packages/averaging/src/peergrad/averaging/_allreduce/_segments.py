"""A round's values travel in segments, which follow each other on each stream.

In a reduced segment, each member gets everyone's values for its shard, and returns their mean. In a
gathered segment, each contributor gives everyone its whole payload. A member therefore gets:

    as the owner of a shard    plain tensors, each dense bucket, buffers
    from each other member     its sparse buckets, and then its means of those three
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from peergrad.averaging._allreduce._input import PreparedInput
from peergrad.averaging._allreduce._plan import ChunkPlanner
from peergrad.averaging._codecs._buckets import Bucket
from peergrad.averaging._tensors._checks import is_finite
from peergrad.averaging._tensors._memory import Chunk, PayloadPool, Staging, TensorReader, empty
from peergrad.averaging._tensors._reductions import WeightedMean, maximum
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError


class StagingAreas:
    """Holds the memory for a round's results, which is kept from one round to the next."""

    def __init__(self) -> None:
        self.plain = Staging([])
        """It is for the tensors that travel as they are."""
        self.decoded = Staging([])
        """It is for those that are decoded, but not in place, once the round has committed."""
        self.buffers = Staging([])
        self.payloads = PayloadPool()


class Segment(ABC):
    """Says where the results of one part of a round are staged, and which of them are sound."""

    @abstractmethod
    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        """Returns where a chunk that `member` sends to everyone is kept until the commit."""

    @abstractmethod
    def check(self, staged: torch.Tensor) -> None:
        """Raises `ProtocolError` for what no sound member sends."""


class ReducedSegment(Segment):
    """It goes through a reduce-scatter and then an all-gather."""

    ours: TensorReader
    shards: Mapping[PeerId, list[Chunk]]
    is_clipped = True

    @abstractmethod
    def reduce(
        self, parts: Sequence[torch.Tensor], mean: WeightedMean, staged: torch.Tensor
    ) -> int | None:
        """Writes to `staged`, or returns the index of a part that is not finite."""


class PlainSegment(ReducedSegment):
    """Its values travel in their own dtypes."""

    def __init__(
        self, planner: ChunkPlanner, ours: TensorReader, staging: Staging, *, is_clipped: bool
    ) -> None:
        self.ours, self.is_clipped = ours, is_clipped
        self.shards = planner.shard_elements(staging.counts)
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


class EncodedSegment(ReducedSegment):
    """The owner of a chunk encodes its mean once. Everyone decodes those bytes, and so does it."""

    def __init__(
        self, planner: ChunkPlanner, bucket: Bucket, ours: TensorReader, pool: PayloadPool
    ) -> None:
        self._bound = bucket.bound
        self.ours = ours
        self.shards = planner.shard_records(bucket)
        self.flat = pool.take(bucket.nbytes)

    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        return self.flat[chunk.start : chunk.stop]

    def check(self, staged: torch.Tensor) -> None:
        self._bound.require_finite(staged)

    def reduce(
        self, parts: Sequence[torch.Tensor], mean: WeightedMean, staged: torch.Tensor
    ) -> int | None:
        return self._bound.encode_mean(parts, mean, staged)


class GatheredSegment(Segment):
    """It goes only through an all-gather, since the mean of sparse payloads would be dense."""

    def __init__(
        self, planner: ChunkPlanner, bucket: Bucket, flats: Mapping[PeerId, torch.Tensor]
    ) -> None:
        self._bound = bucket.bound
        self.flats = flats
        self.chunks = planner.cut_records(bucket)

    def staged(self, member: PeerId, chunk: Chunk) -> torch.Tensor:
        return self.flats[member][chunk.start : chunk.stop]

    def check(self, staged: torch.Tensor) -> None:
        self._bound.require_finite(staged)


class SegmentLayout:
    """Lists one round's segments in their order. It only ever grows at the end of a shard."""

    def __init__(self, planner: ChunkPlanner, ours: PreparedInput, staging: StagingAreas) -> None:
        self._planner = planner
        self._ours = ours
        readers = {bucket: TensorReader([]) for bucket in ours.plan.buckets} | ours.payloads
        self._encoded = {
            bucket: EncodedSegment(planner, bucket, readers[bucket], staging.payloads)
            for bucket in ours.plan.buckets
            if not bucket.is_sparse
        }
        self._gathered: dict[Bucket, GatheredSegment] = {}
        plain = PlainSegment(planner, ours.plain, staging.plain, is_clipped=True)
        self._reduced: list[ReducedSegment] = [plain, *self._encoded.values()]

    @property
    def dense_flats(self) -> list[torch.Tensor]:
        """They hold the encoded means of the dense buckets."""
        return [segment.flat for segment in self._encoded.values()]

    def add_buffers(self, ours: TensorReader, staging: Staging) -> None:
        self._reduced.append(PlainSegment(self._planner, ours, staging, is_clipped=False))

    def add_sparse_buckets(self, contributors: Sequence[PeerId], us: PeerId) -> None:
        for bucket in self._ours.plan.buckets:
            if bucket.is_sparse:
                flats = {
                    peer: self._ours.flats[bucket]
                    if peer == us
                    else empty(bucket.nbytes, torch.uint8)
                    for peer in sorted(contributors)
                }
                self._gathered[bucket] = GatheredSegment(self._planner, bucket, flats)

    def shard_of(self, member: PeerId) -> list[tuple[ReducedSegment, Chunk]]:
        """Returns the chunks that `member` reduces."""
        return [(segment, chunk) for segment in self._reduced for chunk in segment.shards[member]]

    def gathered_from(self, member: PeerId) -> list[tuple[Segment, Chunk]]:
        """Returns the chunks of the sparse payloads of `member`."""
        segments = [each for each in self._gathered.values() if member in each.flats]
        return [(segment, chunk) for segment in segments for chunk in segment.chunks]

    def results_of(self, member: PeerId) -> list[tuple[Segment, Chunk]]:
        """Returns the chunks that `member` sends to everyone."""
        return [*self.gathered_from(member), *self.shard_of(member)]

    def payloads(self) -> dict[int, list[torch.Tensor]]:
        """Returns what each encoded tensor's mean is decoded from, by the tensor's index."""
        flats = [(bucket, segment.flat) for bucket, segment in self._encoded.items()]
        for bucket, gathered in self._gathered.items():
            flats += [(bucket, flat) for flat in gathered.flats.values()]
        payloads: dict[int, list[torch.Tensor]] = {}
        for bucket, flat in flats:
            for index, payload in bucket.split(flat).items():
                payloads.setdefault(index, []).append(payload)
        return payloads
