"""A round sees a list of tensors as one flat vector for each dtype."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from peergrad.averaging._tensors._bus import copy_across
from peergrad.averaging._tensors._checks import DTYPES, is_flat_on_cpu
from peergrad.averaging._tensors._device import HOST, Fence
from peergrad.utils import Offload

CACHE_LINE_BYTES = 64


class Chunk(NamedTuple):
    """It names a range of elements in the vector of one dtype."""

    dtype: torch.dtype
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.dtype.itemsize


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Returns the memory of a flat, contiguous CPU tensor, with no copy."""
    return tensor.view(torch.uint8).numpy().data


class _ArrayView:
    """Shows numpy a contiguous tensor's bytes. After `bytes_of`, it could never be resized."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.nbytes,),
            "data": (tensor.data_ptr(), False),
        }


def view_of(tensor: torch.Tensor) -> memoryview:
    """Returns the memory of a tensor that `is_flat_on_cpu`, which is left as it was."""
    return np.asarray(_ArrayView(tensor)).data


class TensorReader:
    """Reads our own values by chunk. Those on a device cross only when the network is ready."""

    def __init__(self, tensors: Sequence[torch.Tensor], fence: Fence | None = None) -> None:
        """They must be detached, so that the caller cannot swap their memory for another.

        With `fence`, those on a device must be contiguous. Without, they are copied at once.
        """
        self._fence = fence
        self._parts: dict[torch.dtype, list[memoryview | torch.Tensor]] = {}
        for tensor in filter(torch.Tensor.numel, tensors):
            parts = self._parts.setdefault(tensor.dtype, [])
            if fence is not None and not tensor.is_cpu:
                parts.append(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
            else:
                parts.append(view_of(tensor if is_flat_on_cpu(tensor) else _flat_copy(tensor)))
        self._starts = {
            dtype: [0, *itertools.accumulate(map(len, parts))]
            for dtype, parts in self._parts.items()
        }

    def release(self) -> None:
        """Lets go of the values now, without waiting for the garbage collector."""
        self._parts.clear()

    async def read(self, chunk: Chunk, offload: Offload) -> memoryview:
        parts, starts = self._parts[chunk.dtype], self._starts[chunk.dtype]
        start, stop = chunk.start * chunk.dtype.itemsize, chunk.stop * chunk.dtype.itemsize
        first = bisect.bisect_right(starts, start) - 1
        last = bisect.bisect_left(starts, stop) - 1
        pieces = parts[first : last + 1]
        pieces[-1] = pieces[-1][: stop - starts[last]]
        pieces[0] = pieces[0][start - starts[first] :]
        on_host = [each for each in pieces if isinstance(each, memoryview)]
        if len(on_host) < len(pieces):
            return await offload(partial(self._download, pieces))
        return on_host[0] if len(on_host) == 1 else memoryview(bytearray().join(on_host))

    def _download(self, pieces: list[memoryview | torch.Tensor]) -> memoryview:
        assert self._fence is not None
        sources = [
            torch.frombuffer(each, dtype=torch.uint8) if isinstance(each, memoryview) else each
            for each in pieces
        ]
        sizes = list(map(len, sources))
        joined = empty(sum(sizes), torch.uint8)
        with self._fence.aside():
            copy_across(zip(joined.split_with_sizes(sizes), sources, strict=True))
        return bytes_of(joined)


class Staging:
    """Holds a round's result on the host until the commit. Reusing it saves the page faults."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.counts = _count_elements(tensors)
        self._scratch: dict[int, torch.Tensor] = {}
        self._vectors = {dtype: empty(count, dtype) for dtype, count in self.counts.items()}

    def reused_for(self, tensors: Sequence[torch.Tensor]) -> "Staging":
        """Returns itself if it fits `tensors`, and otherwise a new area that does."""
        if _count_elements(tensors) == self.counts:
            return self
        staging = Staging(tensors)
        staging._scratch = self._scratch
        return staging

    def hand_over(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns where these tensors are staged, and never uses that memory again."""
        places = list(self.places_of(tensors))
        self.counts, self._vectors = {}, {}
        return places

    def scratch(self, index: int, size: int) -> torch.Tensor:
        """Returns bytes for chunks on their way in, which are reused too.

        An aborted round's objects end in reference cycles, so buffers of its own would linger.
        """
        if index not in self._scratch or len(self._scratch[index]) < size:
            self._scratch[index] = empty(size, torch.uint8)
        return self._scratch[index]

    def view(self, chunk: Chunk) -> torch.Tensor:
        return self._vectors[chunk.dtype][chunk.start : chunk.stop]

    def places_of(self, tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yields where each of the tensors that it was made for is staged."""
        sizes: dict[torch.dtype, list[int]] = {}
        for tensor in tensors:
            sizes.setdefault(tensor.dtype, []).append(tensor.numel())
        # One split is far quicker than a slice for each of thousands of tensors.
        pieces = {
            dtype: iter(self._vectors.get(dtype, empty(0, dtype)).split_with_sizes(each))
            for dtype, each in sizes.items()
        }
        for tensor in tensors:
            piece = next(pieces[tensor.dtype])
            yield piece if tensor.dim() == 1 else piece.view(tensor.shape)

    def copy_to(self, tensors: Sequence[torch.Tensor]) -> None:
        # Inference mode may write to any tensor: one that requires grad, or an inference tensor.
        with torch.inference_mode():
            copy_across(zip(tensors, self.places_of(tensors), strict=True))


class PayloadPool:
    """Hands the memory of payloads from a finished call to the next, which saves the page faults.

    Nothing comes back from a call that was cut short, since its thread may still be encoding.
    """

    def __init__(self, flats: Iterable[torch.Tensor] = ()) -> None:
        self._by_size: dict[int, list[torch.Tensor]] = {}
        for flat in flats:
            self._by_size.setdefault(len(flat), []).append(flat)

    def take(self, size: int) -> torch.Tensor:
        try:
            return self._by_size[size].pop()
        except LookupError:
            return empty(size, torch.uint8)


def empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns an uninitialised vector in the host's memory."""
    with torch.inference_mode(False):  # Or a later round, outside that mode, could not write to it.
        return HOST.empty([count], dtype)


def _count_elements(tensors: Sequence[torch.Tensor]) -> dict[torch.dtype, int]:
    counts = dict.fromkeys(DTYPES, 0)
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel()
    return {dtype: count for dtype, count in counts.items() if count}


def _flat_copy(tensor: torch.Tensor) -> torch.Tensor:
    flat = empty(tensor.numel(), tensor.dtype)
    copy_across([(flat.view(tensor.shape), tensor)])
    return flat
