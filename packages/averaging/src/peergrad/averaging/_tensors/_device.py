"""This module alone knows what accelerators can do, and it asks `torch.accelerator` or tries.

Arithmetic runs on the stream that the user's own kernels are on, whichever thread queues it. That
keeps it in order, and suits torch's allocator, which reuses memory by stream. Only copies that must
not wait for the user's later kernels go on a stream of their own.
"""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property

import torch

# These abort the process if two threads use them at once, which cannot be found out by trying.
SINGLE_THREADED = {"mps"}
# A piece bounds the temporaries of a pass over a tensor. On the CPU this is for each of torch's
# threads: few enough values for the cache, and enough to hide Python's cost.
CPU_PIECE_VALUES = 2**19
DEVICE_PIECE_VALUES = 2**22
# From the size of a huge page, a host tensor of ours has pages of its own.
MAPPED_FROM_BYTES = 2**21
# The last is from a library such as cuBLAS, which allocates for each new thread by itself.
_OUT_OF_MEMORY_TEXTS = "out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED"


class Device:
    """Says what one device can do. `Device.of` gives the same object for it each time."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.is_cpu = place.type == "cpu"

    @staticmethod
    @cache
    def of(place: torch.device) -> "Device":
        return Device(place)

    @property
    def is_single_threaded(self) -> bool:
        """If so, only the thread that trains on it may touch it."""
        return self.place.type in SINGLE_THREADED

    @property
    def piece_values(self) -> int:
        return CPU_PIECE_VALUES * torch.get_num_threads() if self.is_cpu else DEVICE_PIECE_VALUES

    @cached_property
    def has_float64(self) -> bool:
        return _works(lambda: torch.empty(1, dtype=torch.float64, device=self.place))

    @cached_property
    def has_streams(self) -> bool:
        # In torch 2.6, asking for an absent accelerator raises.
        if self.is_cpu or self.is_single_threaded or not torch.accelerator.is_available():
            return False
        accelerator = torch.accelerator.current_accelerator()
        is_ours = accelerator is not None and accelerator.type == self.place.type
        return is_ours and _works(lambda: self.record_event().query())

    @cached_property
    def has_pinned_memory(self) -> bool:
        return self.has_streams and _works(lambda: pinned_bytes(1))

    @property
    def is_capturing(self) -> bool:
        """If so, the calling thread's kernels are being recorded in a graph, and do not run."""
        module = getattr(torch, self.place.type, None)
        return getattr(module, "is_current_stream_capturing", lambda: False)()

    @property
    def stream(self) -> torch.Stream:
        """The calling thread queues its kernels on this."""
        return torch.accelerator.current_stream(self.place)

    @cached_property
    def side_stream(self) -> torch.Stream:
        return type(self.stream)(self.place)

    def record_event(self) -> torch.Event:
        return self.stream.record_event()

    @contextmanager
    def using(self, stream: torch.Stream) -> Iterator[None]:
        """This device stays the current one, since going back may start a context on another."""
        previous = self.stream
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor whose memory is really given back when it is freed.

        On the host, glibc keeps freed blocks of up to 32 MiB, and torch's aligned ones seldom fit
        there again. Replacing a model's tensors in turn would leave gaps of twice the model's size.
        """
        if self.is_cpu and (size := math.prod(shape) * dtype.itemsize) >= MAPPED_FROM_BYTES:
            with suppress(OSError):  # If there is no memory, torch has its own error for that.
                return torch.frombuffer(_map_pages(size), dtype=dtype).view(tuple(shape))
        return torch.empty(tuple(shape), dtype=dtype, device=self.place)

    def trim(self) -> None:
        """Gives back the gaps that torch's own tensors have left on the host. See `empty`."""
        if self.is_cpu and sys.platform == "linux":
            with suppress(AttributeError):  # Only glibc has it.
                ctypes.CDLL(None).malloc_trim(0)

    def room_for(self, sizes: Iterable[int]) -> list[int]:
        """Returns those of these numbers of bytes that can be allocated together just now."""
        held = []
        for size in sizes:
            try:
                held.append(torch.empty(size, dtype=torch.uint8, device=self.place))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        return [len(each) for each in held]


HOST = Device(torch.device("cpu"))


class Fence:
    """Marks the kernels that the calling thread has queued for the devices of some tensors.

    Each thread has its own current stream, so another may use those tensors only through this.
    """

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        devices = map(Device.of, {each.device for each in tensors if not each.is_cpu})
        self._marks = [(d, d.stream, d.record_event()) for d in devices if d.has_streams]

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """The block's kernels follow all that has been queued on the marked streams, even since."""
        with ExitStack() as stack:
            for device, stream, _ in self._marks:
                stack.enter_context(device.using(stream))
            yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """The block's copies follow the marks, but no later kernel. It must allocate nothing."""
        with ExitStack() as stack:
            for device, _, event in self._marks:
                stack.enter_context(device.using(device.side_stream))
                device.side_stream.wait_event(event)
            yield

    def wait(self) -> None:
        for *_, event in self._marks:
            event.synchronize()


def pinned_bytes(count: int) -> torch.Tensor:
    with torch.inference_mode(False):  # Or it could not be written to outside that mode.
        return torch.empty(count, dtype=torch.uint8, device="cpu").pin_memory()


def is_out_of_memory(error: BaseException) -> bool:
    """Only some of torch's allocators raise the class that it has for that."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
    )


def _map_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Linux's are several times as quick to touch first.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):  # That says nothing of the device, and must not be remembered.
            raise
        return False
    return True
