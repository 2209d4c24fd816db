"""Keeps trees of tensors on disk, in files that have no name and so never outlive the process.

All of it blocks, and any thread may use it. A file goes when nothing refers to a tree in it.
"""

import errno
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import FileIO
from itertools import accumulate, chain
from typing import Any

import torch

from peergrad.averaging import Fence, PackedState, TensorSource
from peergrad.optim._recovery._pieces import LiveTensor, bytes_of
from peergrad.optim._state._tree import UNLIMITED_BYTES
from peergrad.utils import ProcessOwner

# Trees share a file until it is this large, since a process may have few files open.
SEGMENT_BYTES = 2**30
PIECE_BYTES = 2**22
# `/tmp` is often in memory, and this is where large temporary files belong.
LARGE_FILES = "/var/tmp"


def spool_folder() -> str:
    is_usable = os.name == "posix" and os.access(LARGE_FILES, os.W_OK)
    return os.environ.get("TMPDIR") or (LARGE_FILES if is_usable else tempfile.gettempdir())


class _Segment:
    """This is one file, which only grows."""

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = 0
        weakref.finalize(self, _discard, self._file, ProcessOwner()).atexit = False

    def append(self, data: memoryview) -> None:
        while data:
            with self._lock:
                self._file.seek(self.size)
                written = self._file.write(data[:PIECE_BYTES])
            self.size, data = self.size + written, data[written:]

    def read_into(self, buffer: memoryview, start: int) -> memoryview:
        rest = buffer
        while rest:
            with self._lock:
                self._file.seek(start + len(buffer) - len(rest))
                if not (count := self._file.readinto(rest[:PIECE_BYTES])):
                    raise OSError(errno.EIO, "a temporary file has lost its end")
            rest = rest[count:]
        return buffer


class _SpooledTensor(TensorSource):
    """Its bytes begin at `start` in a segment."""

    def __init__(self, like: torch.Tensor, segment: _Segment, start: int) -> None:
        super().__init__(like.dtype, like.shape)
        self._segment, self._start = segment, start

    def read(self, start: int, stop: int) -> memoryview:
        return self._segment.read_into(memoryview(bytearray(stop - start)), self._start + start)


class SpooledTree:
    """This names a tree on disk: its outline, and then the bytes of each tensor."""

    def __init__(self, segment: _Segment, start: int, outline_bytes: int) -> None:
        self._segment, self._start, self._outline_bytes = segment, start, outline_bytes

    def read(self) -> Any:
        packed, starts = self._allocate("cpu")
        for tensor, start in zip(packed.tensors, starts, strict=False):
            self._segment.read_into(bytes_of(tensor), start)
        return packed.unpack()

    def open(self) -> Any:
        """Returns it with a `TensorSource` for each tensor, which takes no memory."""
        packed, starts = self._allocate("meta")
        pairs = zip(packed.tensors, starts, strict=False)
        sources: list[Any] = [_SpooledTensor(each, self._segment, start) for each, start in pairs]
        return PackedState(packed.outline, sources).unpack()

    def _allocate(self, device: str) -> tuple[PackedState, Iterable[int]]:
        outline = self._segment.read_into(memoryview(bytearray(self._outline_bytes)), self._start)
        packed = PackedState.empty(bytes(outline), device=device, max_bytes=UNLIMITED_BYTES)
        sizes = (each.nbytes for each in packed.tensors)
        return packed, accumulate(sizes, initial=self._start + self._outline_bytes)


class Spool:
    """A spool takes at most `max_bytes`, and leaves the disk as much room as it takes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._segments: list[weakref.ref[_Segment]] = []
        self._lock = threading.Lock()

    def write(self, tree: Any) -> SpooledTree:
        """Raises `OSError` if it cannot. Tensors on a device are read on this thread's stream."""
        packed, folder = PackedState.of(tree), spool_folder()
        nbytes = len(packed.outline) + sum(each.nbytes for each in packed.tensors)
        with self._lock:
            try:
                segment = self._segment_for(nbytes, folder)
                spooled = SpooledTree(segment, segment.size, len(packed.outline))
                for piece in chain([memoryview(packed.outline)], *map(_pieces, packed.tensors)):
                    segment.append(piece)
            except OSError as error:
                cause = error.strerror or error
                text = f"cannot write to {folder} ({cause}); set TMPDIR to a folder with room"
                raise OSError(text) from None
        return spooled

    def _segment_for(self, nbytes: int, folder: str) -> _Segment:
        segments = [each for ref in self._segments if (each := ref()) is not None]
        used = sum(each.size for each in segments)
        limit = min(self._max_bytes, (used + shutil.disk_usage(folder).free) // 2)
        if used + nbytes > limit:
            raise OSError(errno.ENOSPC, f"this peer may take only {limit / 1e6:,.0f} MB there")
        if not segments or segments[-1].size >= min(SEGMENT_BYTES, limit // 4):
            segments.append(_Segment(folder))
        self._segments = list(map(weakref.ref, segments))
        return segments[-1]


def _pieces(tensor: torch.Tensor) -> Iterator[memoryview]:
    if tensor.is_cpu and tensor.is_contiguous():
        yield bytes_of(tensor)
        return
    source = LiveTensor(tensor, Fence())
    for start in range(0, source.nbytes, PIECE_BYTES):
        yield source.read(start, min(start + PIECE_BYTES, source.nbytes))


def _discard(file: FileIO, process: ProcessOwner) -> None:
    """Freeing a large file takes long, and the last reference may go on the node's loop."""

    def free() -> None:
        with suppress(OSError), file:
            file.truncate(0)  # A forked data loader may have it open too.

    if process.is_current():
        with suppress(RuntimeError):  # The process is ending, or is out of threads.
            threading.Thread(target=free, name="peergrad-spool", daemon=True).start()
            return
    file.close()
