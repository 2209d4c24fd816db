"""A manifest says how a state is cut into chunks, and tells a good chunk from a bad one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import xxhash

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._codecs._trees import TensorEncoding, accept
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.averaging._transfer._states import TensorSource
from peergrad.utils import ProtocolError

HASH_BYTES = 16
# Small chunks share the work evenly, and large ones cost less a byte.
MIN_CHUNK_BYTES = 2**15
MAX_CHUNK_BYTES = 2**20
TARGET_CHUNKS = 256


class StateChunk(NamedTuple):
    """It names a range of bytes in one tensor."""

    tensor: int
    start: int
    size: int

    def within(self, memory: Sequence[memoryview | TensorSource]) -> memoryview:
        """It blocks if its tensor is a `TensorSource`."""
        whole, start, stop = memory[self.tensor], self.start, self.start + self.size
        return whole.read(start, stop) if isinstance(whole, TensorSource) else whole[start:stop]


@dataclass(frozen=True)
class Manifest:
    """Donors with equal manifests hold the same bytes, so any of them can send any chunk."""

    version: int
    outline: bytes = field(compare=False)
    hashes: bytes = field(compare=False)
    encodings: Mapping[int, TensorEncoding] = field(compare=False)
    """It goes by position, and has the tensors whose chunks hold a codec's payload."""
    size: int = field(compare=False)
    """It counts the bytes of all the chunks."""
    decoded_size: int = field(compare=False)
    chunks: Sequence[StateChunk] = field(compare=False)
    digest: bytes = field(init=False)
    """Manifests are compared by it, since a download compares them again after every chunk."""

    def __post_init__(self) -> None:
        signatures = sorted((at, each.signature) for at, each in self.encodings.items())
        parts = self.outline, self.hashes, repr(signatures).encode()
        digest = xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_128_digest, parts)))
        object.__setattr__(self, "digest", digest)

    @classmethod
    def of(
        cls,
        version: int,
        packed: PackedState,
        encodings: Mapping[int, TensorEncoding],
        memory: Sequence[memoryview | TensorSource],
    ) -> Self:
        """Hashes `memory`, the bytes that travel for each tensor."""
        sizes = [each.nbytes for each in memory]
        chunks = _cut(sizes)
        hashes = b"".join(hash_of(chunk.within(memory)) for chunk in chunks)
        return cls(version, packed.outline, hashes, encodings, sum(sizes), _size(packed), chunks)

    @classmethod
    def checked(
        cls,
        version: int,
        outline: bytes,
        hashes: bytes,
        signatures: Mapping[int, str],
        *,
        max_bytes: int,
        codec: CodecChoice,
    ) -> Self:
        """Makes one of what a donor sent, or raises `ProtocolError` if that does not add up."""
        packed = PackedState.empty(outline, device="meta", max_bytes=max_bytes)
        encodings = accept(packed, signatures, codec)
        sizes = [encodings.get(at, tensor).nbytes for at, tensor in enumerate(packed.tensors)]
        step = chunk_bytes_for(sum(sizes))
        count = sum(len(range(0, size, step)) for size in sizes)
        if len(hashes) != count * HASH_BYTES:
            raise ProtocolError(f"it sent {len(hashes):,} bytes of hashes for {count:,} chunks")
        return cls(version, outline, hashes, encodings, sum(sizes), _size(packed), _cut(sizes))

    def hash_at(self, index: int) -> bytes:
        return self.hashes[index * HASH_BYTES : (index + 1) * HASH_BYTES]


def hash_of(data: memoryview) -> bytes:
    return xxhash.xxh3_128_digest(data)


def chunk_bytes_for(state_bytes: int) -> int:
    """Returns a power of two, so that a state which has grown a little is cut the same way."""
    size = 1 << (state_bytes // TARGET_CHUNKS).bit_length()
    return min(max(size, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)


def _size(packed: PackedState) -> int:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in packed.tensors)


def _cut(sizes: Sequence[int]) -> list[StateChunk]:
    step = chunk_bytes_for(sum(sizes))
    return [
        StateChunk(tensor, start, min(step, size - start))
        for tensor, size in enumerate(sizes)
        for start in range(0, size, step)
    ]
