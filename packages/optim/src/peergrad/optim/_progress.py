"""What the others' latest reports mean for this peer. No I/O, and safe to read from any thread."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from peergrad.optim._goal import Tally
from peergrad.optim._history import History, rank
from peergrad.optim._wire_pb2 import Pace, Status
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError

# A step waits for a peer for a few of its batches, within these bounds.
PATIENCE_BATCHES = 3
MIN_PATIENCE_SECONDS = 5.0
MAX_PATIENCE_SECONDS = 600.0
# And this much more while it replays rounds, and for its first batch at the start of the run.
JOINING_PATIENCE_SECONDS = 30.0


def is_settled(status: Status) -> bool:
    """Whether the peer stands by its history, and serves it."""
    return status.phase in (Status.ACCUMULATING, Status.READY)


def with_pace(status: Status, pace: Pace) -> Status:
    copy = Status()
    copy.CopyFrom(status)
    copy.pace.CopyFrom(pace)
    return copy


class Call(NamedTuple):
    """Our call for the step after `head`."""

    head: History
    at: float
    grace: float
    """The seconds that any peer may need to prepare its tensors."""
    replay: float
    """And those for the download of a round."""
    sketch_id: str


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
        history, paced_at, since = History.from_wire(status.history), now, now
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

    def tally_at(self, now: float) -> Tally:
        """What it would bring if the step were called now. It would finish its batch."""
        pace, samples = self.status.pace, self.samples_at(now)
        batches = pace.batches + (samples - pace.samples) // (pace.batch_size or 1)
        return Tally(samples, batches).plus_batch(pace.batch_size)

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


@dataclass(frozen=True, kw_only=True)
class Progress:
    kind: bytes
    reports: Mapping[PeerId, Report] = field(default_factory=dict)
    ignored: Collection[PeerId] = ()
    """They have failed to send their state, so their histories do not compete."""

    @cached_property
    def allies(self) -> dict[PeerId, Report]:
        """The peers of our kind."""
        return {peer: each for peer, each in self.reports.items() if each.status.kind == self.kind}

    @cached_property
    def strangers(self) -> dict[bytes, list[PeerId]]:
        """The peers that train something else under our `run_id`, by kind."""
        kinds = defaultdict(list)
        for peer, report in self.reports.items():
            if report.is_settled and peer not in self.allies:
                kinds[report.status.kind].append(peer)
        return dict(kinds)

    @cached_property
    def best(self) -> History | None:
        """The winning history among the others'."""
        holders = Counter(self._served.values())
        return max(holders, key=lambda history: rank(history, holders[history]), default=None)

    @cached_property
    def samples_per_second(self) -> float:
        return sum(each.status.pace.samples_per_second for each in self.allies.values())

    def part_of(self, rate: float) -> float:
        """How much of a step falls to a peer of this rate. Until rates are known, all are equal."""
        if rate and self.samples_per_second:
            return rate / (rate + self.samples_per_second)
        statuses = (each.status for each in self.allies.values())
        idle = sum(each.pace.is_helper or each.phase == Status.WATCHING for each in statuses)
        return 1 / (1 + len(self.allies) - idle)

    def holders_of(self, history: History) -> list[PeerId]:
        return [peer for peer, served in self._served.items() if served == history]

    def wins_over(self, history: History, ours: History) -> bool:
        """Whether `history` wins over ours."""
        return history != ours and (
            rank(history, max(len(self.holders_of(history)), 1))
            > rank(ours, len(self.holders_of(ours)) + 1)
        )

    def better_than(self, ours: History) -> History | None:
        return self.best if self.best is not None and self.wins_over(self.best, ours) else None

    def callers(self, head: History) -> dict[PeerId, Report]:
        """The peers that have samples ready for the step after `head`."""
        ready = ((peer, each) for peer, each in self.allies.items() if each.status.ready_samples)
        return {peer: report for peer, report in ready if report.history == head}

    def sketchers(self, head: History) -> list[PeerId]:
        """The peers that are between the two exchanges of the step after `head`."""
        sketching = ((peer, each) for peer, each in self.allies.items() if each.status.sketch_id)
        return [peer for peer, report in sketching if report.is_ready_after(head)]

    def forecast(self, head: History, toward: int, now: float) -> list[Tally]:
        """What each other trainer would bring to a step if it were called now."""
        return [
            each.tally_at(now)
            for each in self.allies.values()
            if each.status.pace.toward == toward and not each.status.pace.is_helper
            if each.is_settled and each.is_near(head)
        ]

    def awaited(self, peers: Iterable[PeerId], call: Call, now: float) -> dict[PeerId, float]:
        """Which of `peers` a step should wait for, and for how much longer."""
        waits = {}
        for peer in peers:
            if (report := self.reports.get(peer)) is None:
                waits[peer] = call.at + MIN_PATIENCE_SECONDS - now
            elif peer not in self.allies:
                continue
            elif not report.can_make_step_after(call.head):
                # It would never catch up with steps that come faster than it can ask for them.
                if report.is_replaying and report.history.step < call.head.step:
                    waits[peer] = report.since + MIN_PATIENCE_SECONDS - now
            elif not report.is_ready_after(call.head):
                grace = call.grace + (call.replay if report.is_replaying else 0)
                waits[peer] = max(call.at, report.since) + report.patience + grace - now
            elif call.sketch_id not in ("", report.status.sketch_id):
                # Its news may be on the way, or it may have given our sketch up.
                waits[peer] = call.at + MIN_PATIENCE_SECONDS - now
            else:
                # It may be in a long round without us. To go on without it would fork the run.
                waits[peer] = MIN_PATIENCE_SECONDS + call.grace
        return {peer: seconds for peer, seconds in waits.items() if seconds > 0}

    @cached_property
    def _served(self) -> dict[PeerId, History]:
        heeded = ((peer, each) for peer, each in self.allies.items() if peer not in self.ignored)
        return {peer: report.history for peer, report in heeded if report.is_settled}
