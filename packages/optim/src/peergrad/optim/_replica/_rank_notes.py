"""Leaves and reads the ranks' notes, in the store of the user's group.

The first rank often holds that store. If its process freezes or its machine goes, a read blocks for
many minutes, and Ctrl-C cannot end it. So the store is used only from a thread of its own.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeAlias

import torch.distributed as dist

PATIENCE_SECONDS = 3.0

_Use: TypeAlias = Callable[[Any], bytes | None]
_Requests: TypeAlias = SimpleQueue[tuple[_Use, Future[bytes | None]] | None]


class RankNotes:
    """While the store is slow or gone, every note seems to be missing."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.store: Any = _new_store(group)
        """It is None once it has ended with the process that held it, and after `close`."""
        self._latest: Future[bytes | None] | None = None
        self._requests: _Requests = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self.store, self._requests), name="peergrad-ranks", daemon=True
        )
        self._thread.start()
        weakref.finalize(self, self._requests.put, None).atexit = False

    @property
    def is_stuck(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def write(self, key: str, value: bytes) -> None:
        self._use(lambda store: store.set(key, value))

    def read(self, key: str) -> bytes | None:
        if self.is_stuck:
            return None
        return self._use(lambda store: store.get(key) if store.check([key]) else None)

    def close(self) -> None:
        self.store = None
        self._requests.put(None)
        if not self.is_stuck and self._thread is not threading.current_thread():
            self._thread.join(PATIENCE_SECONDS)

    def _use(self, use: _Use) -> bytes | None:
        if self.store is None:
            return None
        seconds = 0 if self.is_stuck else PATIENCE_SECONDS
        answer: Future[bytes | None] = Future()
        self._requests.put((use, answer))
        self._latest = answer
        with suppress(TimeoutError):
            if answer.exception(seconds) is None:
                return answer.result()
            self.store = None
        return None


def _serve(store: Any, requests: _Requests) -> None:
    for use, answer in iter(requests.get, None):
        try:
            answer.set_result(use(store))
        except Exception as error:
            answer.set_exception(error.with_traceback(None))


def _new_store(group: "dist.ProcessGroup") -> Any:
    """Returns a part of the group's store, which is the same for each rank's nth call."""
    from torch.distributed.distributed_c10d import _get_process_group_store

    # The store of `torchrun` outlives the ranks that it restarts.
    prefix = f"peergrad/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    store = _get_process_group_store(group)
    number = store.add(f"{prefix}/groups/{dist.get_rank()}", 1)
    return dist.PrefixStore(f"{prefix}/{number}", store)  # type: ignore[attr-defined]
