"""The stand-in's streams do no work until the host waits for it, so a missing fence shows."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Self

import torch

lock = threading.RLock()


class StandinStream:
    """It has the methods of `torch.Stream` that the project uses."""

    waits = 0
    """The host has waited so often for work that was still queued, on any stream."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._queue: deque[Callable[[], object]] = deque()
        self.done = 0

    @property
    def end(self) -> int:
        return self.done + len(self._queue)

    def enqueue(self, work: Callable[[], object]) -> None:
        with lock:
            self._queue.append(work)

    def run_until(self, position: int) -> None:
        with lock, torch.inference_mode():  # In this mode, the work may write to any tensor.
            while self.done < position:
                self.done += 1
                self._queue.popleft()()

    def record_event(self) -> "StandinEvent":
        return StandinEvent(self)

    def wait_event(self, event: "StandinEvent") -> None:
        if not event.query():
            self.enqueue(event.reach)

    def wait_stream(self, other: Self) -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return not self._queue


class StandinEvent:
    """It marks the end of a stream's queue."""

    def __init__(self, stream: StandinStream) -> None:
        with lock:
            self._stream, self._position = stream, stream.end

    def query(self) -> bool:
        with lock:
            return self._stream.done >= self._position

    def reach(self) -> None:
        self._stream.run_until(self._position)

    def synchronize(self) -> None:
        with lock:
            StandinStream.waits += not self.query()
            self.reach()


class _Current(threading.local):
    """As on a GPU, each thread begins on the one default stream."""

    stream = StandinStream()


current = _Current()
