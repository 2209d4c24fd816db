"""A list of tensors, seen as one flat vector for each dtype."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from peergrad.utils import UsageError

FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# All that can travel, in the order in which they do.
DTYPES = (
    *FLOAT_DTYPES,
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
    torch.bool,
)
HUGE_PAGES_FROM_BYTES = 2**22
CACHE_LINE_BYTES = 64


class Chunk(NamedTuple):
    """A run of elements in the vector of one dtype."""

    dtype: torch.dtype
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.dtype.itemsize


def list_of(name: str, tensors: object) -> list[Any]:
    if isinstance(tensors, torch.Tensor | str | bytes) or not isinstance(tensors, Iterable):
        raise UsageError(f"{name} must be a list of tensors, not a {type(tensors).__name__}")
    return list(tensors)


def check_tensors(tensors: object) -> list[torch.Tensor]:
    checked = list_of("tensors", tensors)
    if not checked:
        raise UsageError("tensors is empty; was it a generator that had been used up?")
    for index, tensor in enumerate(checked):
        if fault := _fault_of(tensor):
            raise UsageError(f"tensor {index} {fault}")
    return checked


def storage_fault(tensor: torch.Tensor) -> str | None:
    """Why the tensor cannot be read and written element by element, if it cannot."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested; only dense tensors can be averaged"
    if tensor.is_meta:
        return "is on the meta device, and holds no values"
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised yet; run a forward pass first"
    if not tensor.is_contiguous() and any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        return "is expanded, so the mean cannot be written to it; pass a clone"
    return None


def describe(tensors: Sequence[torch.Tensor]) -> list[tuple[str, tuple[int, ...]]]:
    return [(str(each.dtype).removeprefix("torch."), tuple(each.shape)) for each in tensors]


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a flat, contiguous CPU tensor, with no copy."""
    return tensor.view(torch.uint8).numpy().data


def is_flat_on_cpu(tensor: torch.Tensor) -> bool:
    """Whether its values lie in order in our memory, where they can be read and written."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # A subclass may wrap others.
        return False
    return (
        tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() > 0
    )


def is_finite(tensor: torch.Tensor) -> bool:
    # One pass and no temporary, unlike `isfinite().all()`. A sum is the quickest, but may overflow.
    if tensor.dtype != torch.float16 and math.isfinite(tensor.sum().item()):
        return True
    return not tensor.numel() or all(math.isfinite(end.item()) for end in torch.aminmax(tensor))


class _Loan:
    """A contiguous tensor's bytes. After `bytes_of`, its owner could never resize it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.nbytes,),
            "data": (tensor.data_ptr(), False),
        }


class Source:
    """Our own values. A contiguous CPU tensor is read where it lies, and any other is copied."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        """They must be detached, so that the caller cannot swap their memory for another."""
        self._memory: dict[torch.dtype, list[memoryview]] = {}
        for tensor in tensors:
            if tensor.numel():
                loan = _Loan(tensor if is_flat_on_cpu(tensor) else _flat_copy(tensor))
                self._memory.setdefault(tensor.dtype, []).append(np.asarray(loan).data)
        self._starts = {
            dtype: [0, *itertools.accumulate(map(len, memory))]
            for dtype, memory in self._memory.items()
        }

    def release(self) -> None:
        """Lets go of the values now, without waiting for the garbage collector."""
        self._memory.clear()

    def read_bytes(self, chunk: Chunk) -> memoryview:
        memory, starts = self._memory[chunk.dtype], self._starts[chunk.dtype]
        start, stop = chunk.start * chunk.dtype.itemsize, chunk.stop * chunk.dtype.itemsize
        first = bisect.bisect_right(starts, start) - 1
        last = bisect.bisect_left(starts, stop) - 1
        pieces = memory[first : last + 1]
        pieces[-1] = pieces[-1][: stop - starts[last]]
        pieces[0] = pieces[0][start - starts[first] :]
        return pieces[0] if len(pieces) == 1 else memoryview(bytearray().join(pieces))

    def read(self, chunk: Chunk) -> torch.Tensor:
        return torch.frombuffer(self.read_bytes(chunk), dtype=chunk.dtype)


class Staging:
    """Where the result gathers until the round commits. Reusing it saves the page faults."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.counts, self._pinned = _count_elements(tensors), _any_on_cuda(tensors)
        self._scratch: dict[int, torch.Tensor] = {}
        self._vectors = {
            dtype: empty(count, dtype, pinned=self._pinned) for dtype, count in self.counts.items()
        }

    def reused_for(self, tensors: Sequence[torch.Tensor]) -> "Staging":
        fits = (_count_elements(tensors), _any_on_cuda(tensors)) == (self.counts, self._pinned)
        return self if fits else Staging(tensors)

    def scratch(self, index: int, size: int) -> torch.Tensor:
        """Bytes for chunks on their way in, reused too.

        An aborted round's objects end in reference cycles, so buffers of its own would linger.
        """
        if index not in self._scratch or len(self._scratch[index]) < size:
            self._scratch[index] = empty(size, torch.uint8)
        return self._scratch[index]

    def view(self, chunk: Chunk) -> torch.Tensor:
        return self._vectors[chunk.dtype][chunk.start : chunk.stop]

    def places_of(self, tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Where each of the tensors that it was made for is staged."""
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
            for tensor, staged in zip(tensors, self.places_of(tensors), strict=True):
                tensor.copy_(staged)


class SpareRuns:
    """Memory for payloads, handed from a finished call to the next, which saves the page faults.

    Nothing comes back from a call that was cut short, since its thread may still be encoding.
    """

    def __init__(self, runs: Iterable[torch.Tensor] = ()) -> None:
        self._by_size: dict[int, list[torch.Tensor]] = {}
        for run in runs:
            self._by_size.setdefault(len(run), []).append(run)

    def take(self, size: int) -> torch.Tensor:
        try:
            return self._by_size[size].pop()
        except LookupError:
            return empty(size, torch.uint8)


def empty(count: int, dtype: torch.dtype, *, pinned: bool = False) -> torch.Tensor:
    with torch.inference_mode(False):  # Or a later round, outside that mode, could not write to it.
        if pinned or (size := count * dtype.itemsize) < HUGE_PAGES_FROM_BYTES:
            return torch.empty(count, dtype=dtype, device="cpu", pin_memory=pinned)
        # numpy asks Linux for huge pages, which are several times as quick to touch first.
        memory = np.empty(size + CACHE_LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE_BYTES
        return torch.from_numpy(memory[start : start + size]).view(dtype)


def mark_pending_work(tensors: Sequence[torch.Tensor]) -> list[torch.cuda.Event]:
    """Events for the kernels that the calling thread has queued, which our threads must await."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return [torch.cuda.current_stream(device).record_event() for device in devices]


def _count_elements(tensors: Sequence[torch.Tensor]) -> dict[torch.dtype, int]:
    counts = dict.fromkeys(DTYPES, 0)
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel()
    return {dtype: count for dtype, count in counts.items() if count}


def _any_on_cuda(tensors: Sequence[torch.Tensor]) -> bool:
    return any(tensor.is_cuda for tensor in tensors)


def _flat_copy(tensor: torch.Tensor) -> torch.Tensor:
    flat = empty(tensor.numel(), tensor.dtype, pinned=tensor.is_cuda)
    flat.view(tensor.shape).copy_(tensor)
    return flat


def _fault_of(tensor: object) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}, not a torch.Tensor"
    if tensor.dtype not in FLOAT_DTYPES:
        return f"is {tensor.dtype}; only float16, bfloat16, float32 and float64 can be averaged"
    return storage_fault(tensor)
