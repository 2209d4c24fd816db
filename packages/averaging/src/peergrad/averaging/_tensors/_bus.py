"""Values cross between the host and a device here, through a little pinned memory that is reused.

Copies go on the calling thread's current stream. One to the host has finished when its function
returns. One to a device has only been queued, but its source is no longer needed.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TypeAlias

import torch

from peergrad.averaging._tensors._device import HOST, Device, pinned_bytes

# torch rounds pinned blocks up to a power of two. Each device has these slots in each direction.
SLOT_BYTES = 2**22
SLOTS = 4
_ALIGNMENT_BYTES = 64

_Copy: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""It is a target and its source."""


class _Slot:
    """Hands out one block of pinned memory from its start to its end."""

    def __init__(self) -> None:
        self._memory, self._used = pinned_bytes(SLOT_BYTES), 0
        self.events: dict[torch.Stream, torch.Event] = {}
        """The device reads the block until these have passed."""

    def take(self, like: torch.Tensor) -> torch.Tensor | None:
        if (start := self._used) + like.nbytes > len(self._memory):
            return None
        self._used += -(-like.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        return self._memory[start : start + like.nbytes].view(like.dtype)

    def reset(self) -> None:
        for event in self.events.values():
            if not event.query():
                event.synchronize()
        self.events, self._used = {}, 0


class _PinnedPool:
    """Copies flat tensors for one device. Small ones share a slot, and so a wait."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._uploads, self._uploading = deque(_Slot() for _ in range(SLOTS)), threading.Lock()
        self._downloads = [_Slot() for _ in range(SLOTS)]
        self._may_download = threading.Semaphore(SLOTS)

    def upload(self, copies: Iterable[_Copy]) -> None:
        with self._uploading:
            for target, source in _cut(copies):
                while (pinned := (slot := self._uploads[0]).take(source)) is None:
                    self._uploads[1].reset()
                    self._uploads.rotate(-1)
                target.copy_(pinned.copy_(source), non_blocking=True)
                slot.events[self._device.stream] = self._device.record_event()

    def download(self, copies: Iterable[_Copy]) -> None:
        with self._may_download:
            slot = self._downloads.pop() if self._downloads else _Slot()
            started: list[_Copy] = []
            for target, source in _cut(copies):
                while (pinned := slot.take(source)) is None:
                    self._finish(slot, started)
                started.append((target, pinned.copy_(source, non_blocking=True)))
            self._finish(slot, started)
            # After an error or Ctrl-C the device may still write to it, so it is not put back.
            self._downloads.append(slot)

    def _finish(self, slot: _Slot, started: list[_Copy]) -> None:
        self._device.record_event().synchronize()
        for target, pinned in started:
            target.copy_(pinned)
        started.clear()
        slot.reset()


@torch.no_grad()
def copy_across(copies: Iterable[_Copy]) -> None:
    """Does `target.copy_(source)` for each pair, wherever the two are."""
    downloads: defaultdict[torch.device, list[_Copy]] = defaultdict(list)
    for target, source in copies:
        if not _suits_pool(target, source):
            target.copy_(source)
        elif not target.is_contiguous() or target.dtype != source.dtype:
            # The host changes the dtype, since the device may lack the other one.
            source = source if target.is_cpu else source.to(target.dtype)
            target.copy_(move(source, target.device))
        elif source.is_cpu:
            _pool_of(target.device).upload([(target, source.contiguous())])
        elif source.is_contiguous():
            downloads[source.device].append((target, source))
        else:  # Its copy on the device goes at once, so that there is only one at a time.
            _pool_of(source.device).download([(target, source.contiguous())])
    for place, batch in downloads.items():
        _pool_of(place).download(batch)


def move(tensor: torch.Tensor, place: torch.device, *, copy: bool = False) -> torch.Tensor:
    """Returns the tensor itself if it is there already, or else a contiguous copy."""
    if tensor.device == place and not copy:
        return tensor
    moved = Device.of(place).empty(tensor.shape, tensor.dtype)
    copy_across([(moved, tensor.detach())])
    return moved


def copy_to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns contiguous copies, even of those that are on the CPU."""
    copies = [HOST.empty(each.shape, each.dtype) for each in tensors]
    copy_across(zip(copies, (each.detach() for each in tensors), strict=True))
    return copies


@cache
def _pool_of(place: torch.device) -> _PinnedPool:
    return _PinnedPool(Device.of(place))


def _suits_pool(target: torch.Tensor, source: torch.Tensor) -> bool:
    if target.is_cpu == source.is_cpu or target.shape != source.shape or not source.numel():
        return False
    are_plain = all(
        each.layout == torch.strided
        and not (each.is_conj() or each.is_neg() or hasattr(each, "__tensor_flatten__"))
        for each in (target, source)
    )
    return are_plain and Device.of((source if target.is_cpu else target).device).has_pinned_memory


def _cut(copies: Iterable[_Copy]) -> Iterator[_Copy]:
    for target, source in copies:
        step = SLOT_BYTES // source.itemsize
        targets, sources = (torch.split(each.view(-1), step) for each in (target, source))
        yield from zip(targets, sources, strict=True)
