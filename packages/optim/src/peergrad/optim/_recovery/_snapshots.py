"""Takes a donor's snapshots on a worker thread, or inside `step()` if only there it can."""

import math
from collections.abc import Callable
from contextlib import suppress

from peergrad.averaging import DeclinedError
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Snapshot
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._state._history import History
from peergrad.utils import Runtime


class SnapshotTaker:
    """A joiner that is declined asks again and again. Meanwhile the training thread takes one.

    The two threads share only attributes that are replaced whole.
    """

    def __init__(self, source: StateSource, runtime: Runtime, limits: RecoveryLimits) -> None:
        self._source = source
        self._offload, self._clock = runtime.offload, runtime.clock
        self._limits = limits
        self._asked = -math.inf, -math.inf
        """A joiner has been declined from the first of these times to the second."""
        self._held: tuple[Snapshot, float] | None = None
        self._failed_at: object = None

    @property
    def is_wanted(self) -> bool:
        return self._clock() - self._asked[1] < self._limits.asking_seconds

    @property
    def has_one(self) -> bool:
        return self._held is not None

    async def take(self, *, is_of_use: Callable[[History], bool]) -> Snapshot:
        """The node's loop calls this. It raises `DeclinedError` if there is none to give yet."""
        held, self._held = self._held, None
        try:
            if held is not None and is_of_use(held[0].history):
                await self._offload(held[0].verify)
                return held[0]
            if self._source.is_sharded:
                raise DeclinedError("its ranks can gather its state only inside step()")
            return await self._offload(self._source.snapshot)
        except DeclinedError:
            now = self._clock()
            self._asked = self._asked[0] if self.is_wanted else now, now
            raise

    def serve(self, *, needs_joiner: bool = False) -> None:
        """The training thread calls this often inside `step()`. It tries once for each step.

        If the next step `needs_joiner`, no round could accept an edit of ours before one has come.
        So a joiner that no other peer serves gets our weights as they are, with the edit open.
        """
        held, (first, last) = self._held, self._asked
        if held is not None and self._clock() - held[1] > self._limits.holding_seconds:
            self._held = held = None
        if held is not None or not self.is_wanted:
            return
        with_edits = needs_joiner and last - first >= self._limits.asking_seconds
        if (attempt := (self._source.version, with_edits)) != self._failed_at:
            self._failed_at = attempt
            with suppress(DeclinedError):
                self._held = self._source.snapshot(with_edits=with_edits), self._clock()
                self._asked, self._failed_at = (-math.inf, -math.inf), None

    def forget(self) -> None:
        self._held = None
