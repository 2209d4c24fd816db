"""Serves the frozen weights that a snapshot leaves out, to a peer that lacks them.

A request names them by their fingerprints, so it holds for any step. They are read from the model
a chunk at a time. Where only the training thread may do that, it writes them to disk first.
"""

import asyncio
import math
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from peergrad.averaging import DeclinedError, SharedState
from peergrad.optim._local._source import StateSource
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._pieces import without_copy
from peergrad.optim._recovery._requests import indices_in
from peergrad.optim._recovery._spool import Spool
from peergrad.optim._state._fingerprints import abridge
from peergrad.utils import Runtime


class FrozenWeights:
    """The node's loop and the training thread share only attributes that are replaced whole."""

    def __init__(
        self, source: StateSource, spool: Spool, runtime: Runtime, limits: RecoveryLimits
    ) -> None:
        self._source = source
        self._spool = spool
        self._offload, self._clock = runtime.offload, runtime.clock
        self._limits = limits
        # Joiners that lack the same weights share one offer, which is then hashed once.
        self._offers: WeakValueDictionary[tuple[bytes, bytes], SharedState] = WeakValueDictionary()
        self._wanted: Mapping[str, bytes] = {}
        self._asked_at = -math.inf
        self._spooled: Mapping[tuple[str, bytes], Any] = {}
        self._failure: str | None = None

    @property
    def is_wanted(self) -> bool:
        """It is True while a joiner waits for our next `step()`."""
        is_recent = self._clock() - self._asked_at < self._limits.asking_seconds
        return is_recent and self._failure is None and bool(self._unspooled(self._wanted))

    async def provide(self, mask: bytes, digest: bytes) -> SharedState:
        """The node's loop calls this. It raises `DeclinedError` if we cannot give them now."""
        source = self._source
        marks = source.marks_at(indices_in(mask))
        if abridge(*marks.values()) != digest:
            raise DeclinedError("its frozen weights are no longer those of the snapshot")
        if source.is_sharded or source.is_single_threaded:
            tensors = await self._from_disk(marks)
        else:
            live = await self._offload(partial(source.frozen_weights, marks))
            tensors = [without_copy(each, source.fence) for each in live]
        return self._offers.setdefault((mask, digest), SharedState(state=tensors))

    def serve(self) -> None:
        """The training thread calls this often inside `step()`."""
        if self.is_wanted:
            self._write_some(self._unspooled(self._wanted))
        elif self._clock() - self._asked_at > self._limits.spooled_seconds:
            self.forget()

    def forget(self) -> None:
        self._spooled = {}

    async def _from_disk(self, marks: Mapping[str, bytes]) -> list[Any]:
        give_up_at, self._failure = self._clock() + self._limits.spooling_seconds, None
        while True:
            self._wanted, self._asked_at, spooled = marks, self._clock(), self._spooled
            if all(each in spooled for each in marks.items()):
                return [spooled[each] for each in marks.items()]
            if (failure := self._failure) or self._clock() > give_up_at:
                raise DeclinedError(failure or "its frozen weights can be read only inside step()")
            await asyncio.sleep(self._limits.spooling_poll_seconds)

    def _unspooled(self, marks: Mapping[str, bytes]) -> list[tuple[str, bytes]]:
        return [each for each in marks.items() if each not in self._spooled]

    def _write_some(self, wanted: list[tuple[str, bytes]]) -> None:
        spooled, written = dict(self._spooled), 0
        try:
            for name, mark in wanted:
                weight = self._source.whole_frozen_weight(name, mark)
                spooled[name, mark] = self._spool.write(weight).open()
                if (written := written + weight.nbytes) >= self._limits.spooled_bytes_per_call:
                    break
            self._spooled = spooled
        except DeclinedError as error:
            self._failure = str(error)
        except OSError as error:
            self._spooled, self._failure = {}, f"it {error}"
