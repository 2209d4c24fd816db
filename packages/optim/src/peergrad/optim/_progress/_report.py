"""One peer's latest status, and what can be forecast from it."""

import math
from dataclasses import dataclass
from typing import Self

from peergrad.optim import _wire_pb2 as wire
from peergrad.optim._state._history import History
from peergrad.optim._strategy._trigger import Counts
from peergrad.optim._wire_pb2 import Pace, Status
from peergrad.utils import ProtocolError

# A step waits for a peer for a few of its batches, within these bounds.
PATIENCE_BATCHES = 3
MIN_PATIENCE_SECONDS = 5.0
MAX_PATIENCE_SECONDS = 600.0
# And this much more while it replays rounds, and for its first batch at the start of the run.
JOINING_PATIENCE_SECONDS = 30.0


def history_to_wire(history: History) -> wire.History:
    return wire.History(
        step=history.step, samples=history.samples, digest=history.digest, lineage=history.lineage
    )


def history_from_wire(message: wire.History) -> History:
    return History.from_tree((message.step, message.samples, message.digest, message.lineage))


def is_settled(status: Status) -> bool:
    """Whether the peer stands by its history, and serves it."""
    return status.phase in (Status.ACCUMULATING, Status.READY)


def with_pace(status: Status, pace: Pace) -> Status:
    copy = Status()
    copy.CopyFrom(status)
    copy.pace.CopyFrom(pace)
    return copy


@dataclass(frozen=True, kw_only=True)
class Report:
    status: Status
    history: History
    paced_at: float
    """When `status.pace` came."""
    since: float
    """When the peer reached this phase of this history."""

    @classmethod
    def of(cls, status: Status, now: float, earlier: Self | None = None) -> Self:
        if not 0 <= status.pace.samples_per_second < math.inf:
            raise ProtocolError(f"a peer reports a rate of {status.pace.samples_per_second}")
        history, paced_at, since = history_from_wire(status.history), now, now
        if earlier is not None:
            if status.pace == earlier.status.pace:
                paced_at = earlier.paced_at
            if (status.phase, history) == (earlier.status.phase, earlier.history):
                since = earlier.since
        return cls(status=status, history=history, paced_at=paced_at, since=since)

    @property
    def is_settled(self) -> bool:
        return is_settled(self.status)

    @property
    def is_replaying(self) -> bool:
        return self.status.phase == Status.REPLAYING

    def samples_at(self, now: float) -> int:
        """An estimate of the samples that it has taken toward `pace.toward`."""
        pace = self.status.pace
        if not pace.batch_size:
            return pace.samples
        # Had it got any further, it would have reported. So a paused peer does not count for ever.
        unreported = max(pace.next_report_at - pace.samples - 1, 0)
        since = min(pace.samples_per_second * (now - self.paced_at), unreported)
        return pace.samples + int(since) // pace.batch_size * pace.batch_size

    def counts_at(self, now: float) -> Counts:
        """What it would bring if the step were called now. It would finish its batch."""
        pace, samples = self.status.pace, self.samples_at(now)
        batches = pace.batches + (samples - pace.samples) // (pace.batch_size or 1)
        return Counts(samples, batches).plus_batch(pace.batch_size)

    def is_ready_after(self, head: History) -> bool:
        return self.status.phase == Status.READY and self.history == head

    def is_near(self, history: History) -> bool:
        """Whether it is on `history`, or may be just one round away from it."""
        return self.history == history or abs(self.history.step - history.step) == 1

    def can_make_step_after(self, head: History) -> bool:
        if self.history == head:
            return self.is_settled or self.is_replaying
        is_about_to_arrive = self.status.phase in (Status.READY, Status.REPLAYING)
        return is_about_to_arrive and self.history.step + 1 == head.step

    @property
    def patience(self) -> float:
        pace = self.status.pace
        rate = pace.samples_per_second
        seconds = PATIENCE_BATCHES * pace.batch_size / rate if rate else 0.0
        is_starting = not (rate or pace.is_helper or self.history.step)
        if is_starting or self.is_replaying:
            seconds += JOINING_PATIENCE_SECONDS
        return min(max(seconds, MIN_PATIENCE_SECONDS), MAX_PATIENCE_SECONDS)
