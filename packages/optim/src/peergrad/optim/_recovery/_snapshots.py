"""Takes a donor's snapshots on a worker thread, or inside `step()` if only there it can."""

import math
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from peergrad.averaging import DeclinedError, SharedState
from peergrad.optim._local._source import StateSource
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._state._history import History
from peergrad.utils import Runtime


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedSnapshot(SharedState):
    """It has no version, so that a joiner takes the step that most donors offer."""

    history: History
    has_open_edits: bool


class SnapshotTaker:
    """There is one snapshot at a time. It lives for as long as an upload holds it.

    A joiner that is declined asks again and again, and meanwhile the training thread takes one. The
    threads share only attributes that are replaced whole.
    """

    def __init__(self, source: StateSource, runtime: Runtime, limits: RecoveryLimits) -> None:
        self._source = source
        self._offload, self._clock = runtime.offload, runtime.clock
        self._limits = limits
        self._taking = threading.Lock()
        self._latest: Callable[[], SharedSnapshot | None] = lambda: None
        self._asked = -math.inf, -math.inf
        """A joiner has been declined from the first of these times to the second."""
        self._held: tuple[SharedSnapshot, float] | None = None
        self._failed_at: object = None
        self._is_retired = False

    @property
    def is_wanted(self) -> bool:
        return self._clock() - self._asked[1] < self._limits.asking_seconds

    @property
    def is_taking(self) -> bool:
        return self._taking.locked()

    @property
    def history(self) -> History | None:
        """It is that of the snapshot, if there is one."""
        latest = self._latest()
        return None if latest is None else latest.history

    async def take(self, *, is_of_use: Callable[[History], bool]) -> SharedSnapshot:
        """The node's loop calls this. It raises `DeclinedError` if there is none to give yet."""
        held, self._held = self._held, None
        if held is not None and is_of_use(held[0].history):
            return held[0]
        del held
        if (shared := self._latest()) is None:
            return await self._take_aside()
        if is_of_use(shared.history) and not (shared.has_open_edits or self._is_retired):
            return shared
        step = shared.history.step
        del shared  # The error's traceback must not keep it.
        raise DeclinedError(f"it is still sending step {step} to another peer")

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
                self._held = self._take(with_edits=with_edits), self._clock()
                self._failed_at = None

    def retire(self) -> None:
        """Gives the present snapshot to no more joiners, so that it ends with its uploads."""
        self._is_retired = True

    def forget(self) -> None:
        self._held = None

    async def _take_aside(self) -> SharedSnapshot:
        try:
            if self._source.is_sharded:
                raise DeclinedError("its ranks can gather its state only inside step()")
            if self._source.is_single_threaded:
                raise DeclinedError("its device can be read only inside step()")
            return await self._offload(self._take)
        except DeclinedError:
            now = self._clock()
            self._asked = self._asked[0] if self.is_wanted else now, now
            raise

    def _take(self, *, with_edits: bool = False) -> SharedSnapshot:
        """Returns the snapshot that another thread has just taken, if there is one."""
        with self._taking:
            if (shared := self._latest()) is None:
                snapshot = self._source.snapshot(with_edits=with_edits)
                shared = SharedSnapshot(
                    state=snapshot.without_frozen().to_tree(),
                    history=snapshot.history,
                    has_open_edits=bool(snapshot.open_edits),
                )
                self._latest, self._is_retired = weakref.ref(shared), False
            self._asked = -math.inf, -math.inf
            return shared
