"""Defines what a peer says about itself, and what the others can forecast from that."""

import math
from dataclasses import dataclass, fields
from typing import Self

from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._wire_pb2 import StatusMessage
from peergrad.optim._runner._rounds import Counts
from peergrad.optim._state._history import History
from peergrad.utils import ProtocolError


@dataclass(frozen=True, kw_only=True)
class Pace:
    """It says how a peer's own batches are going."""

    toward: int = 0
    """Its batches now count toward this round."""
    samples: int = 0
    batches: int = 0
    offered_samples: int = 0
    """It has these in the round that is under way, for the step before `toward`."""
    next_report_at: int = 0
    """It reports again on reaching this many samples, so no forecast may go further."""
    batch_size: int = 0
    """It is zero until the peer has trained on a batch."""
    samples_per_second: float = 0.0
    target_samples: int = 0
    is_helper: bool = False
    is_idle: bool = False
    """Its loader has nothing to deal, so it will take no further batch before that round."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """A peer tells all the others of its run each new one, a few times a step."""

    phase: Phase
    history: History
    """This is its latest committed step, which its model may have yet to take."""
    pace: Pace = Pace()
    config_digest: bytes = b""
    """It covers the shapes, the optimizer and the strategy. An observer has none."""
    ticket: int = 0
    """This is its place in the order of arrival. The lowest came first."""
    is_restored: bool = False
    """It got its history from a checkpoint, and has taken no step since."""
    outworked: bytes = b""
    """It claims that the history with this digest has more samples than its own, but less work."""
    ready_samples: int = 0
    """Once it has called the next step, this is its weight in the round."""
    needs_round: bool = False
    """It has called the round for a lease or to end the run, and so whether or not it has any."""
    is_stale: bool = False
    """Its samples were computed at the weights of the step before."""
    follows: str = ""
    """In a step of several collectives, this is the id of the last one that it has completed."""

    def encode(self) -> bytes:
        history = self.history
        return StatusMessage(
            phase=self.phase,
            step=history.step,
            total_samples=history.samples,
            digest=history.digest,
            lineage=history.lineage,
            empty_rounds=history.empty_rounds,
            stage=history.stage,
            **vars(self.pace),
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        ).SerializeToString()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `ProtocolError` or protobuf's `DecodeError` if it is malformed."""
        message = StatusMessage.FromString(data)
        if not 0 <= message.samples_per_second < math.inf:
            raise ProtocolError(f"it reports a rate of {message.samples_per_second}")
        if message.phase >= len(Phase):
            raise ProtocolError(f"it reports the unknown phase {message.phase}")
        history = message.step, message.total_samples, message.digest, message.lineage
        return cls(
            phase=Phase(message.phase),
            history=History.from_tree((*history, message.empty_rounds, message.stage)),
            pace=Pace(**{name: getattr(message, name) for name in _PACE_FIELDS}),
            **{name: getattr(message, name) for name in _PLAIN_FIELDS},
        )


_PACE_FIELDS = [each.name for each in fields(Pace)]
_PLAIN_FIELDS = [
    each.name for each in fields(Status) if each.name not in ("phase", "history", "pace")
]


@dataclass(frozen=True)
class Report:
    """It holds a peer's latest status, and when its parts came, by our clock."""

    status: Status
    paced_at: float
    since: float
    """The peer reached this phase of this history then, or of this collective of its step."""

    @classmethod
    def of(cls, status: Status, now: float, earlier: Self | None = None) -> Self:
        if earlier is None:
            return cls(status, now, now)
        last = earlier.status
        was_at = last.phase, last.history, last.follows
        has_stayed = (status.phase, status.history, status.follows) == was_at
        paced_at = earlier.paced_at if status.pace == last.pace else now
        return cls(status, paced_at, earlier.since if has_stayed else now)

    @property
    def phase(self) -> Phase:
        return self.status.phase

    @property
    def history(self) -> History:
        return self.status.history

    @property
    def pace(self) -> Pace:
        return self.status.pace

    def samples_at(self, now: float) -> int:
        """Estimates the samples that it has taken toward `pace.toward`."""
        pace = self.pace
        if pace.is_idle or not pace.batch_size:
            return pace.samples
        # Had it got any further, it would have reported. So a paused peer does not count for ever.
        unreported = max(pace.next_report_at - pace.samples - 1, 0)
        since = min(pace.samples_per_second * (now - self.paced_at), unreported)
        return pace.samples + int(since) // pace.batch_size * pace.batch_size

    def counts_at(self, now: float) -> Counts:
        """Estimates what it would bring if the step were called now. It would finish its batch."""
        pace, samples = self.pace, self.samples_at(now)
        if pace.is_idle:
            return Counts(samples, pace.batches)
        batches = pace.batches + (samples - pace.samples) // (pace.batch_size or 1)
        return Counts(samples, batches).plus_batch(pace.batch_size)

    def has_run_out(self, head: History) -> bool:
        """Tells whether its loader has nothing more to deal before the round after `head`."""
        return self.pace.is_idle and self.pace.toward == head.rounds + 1

    def is_near(self, history: History) -> bool:
        """Tells whether it is on `history`, or may be just one round away from it."""
        return self.history == history or abs(self.history.rounds - history.rounds) == 1

    def can_make_step_after(self, head: History) -> bool:
        is_replaying = self.phase is Phase.REPLAYING
        if self.history == head:
            return self.phase.is_settled or is_replaying
        is_one_behind = self.history.rounds + 1 == head.rounds
        return (self.phase.has_called_step or is_replaying) and is_one_behind
