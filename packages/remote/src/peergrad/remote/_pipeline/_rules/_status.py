"""Defines what each peer of a pipeline keeps all the others told of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import lru_cache
from typing import Self, TypeAlias

from peergrad.optim import History
from peergrad.p2p import PeerId, parse_protobuf
from peergrad.remote._pipeline import _limits as limits
from peergrad.remote._pipeline._wire_pb2 import SavedStage, StatusMessage
from peergrad.utils import ProtocolError, UsageError, deserialize, serialize


class ReplicaActivity(IntEnum):
    """A peer is doing one of these. The numbers travel."""

    AWAY = 0
    """The user's own code is running."""
    READY = 1
    """It waits for a plan."""
    WORKING = 2
    """It is in a plan, at its passes or its averaging."""
    COMMITTING = 3
    """It is in the commit of its plan, or is applying that."""
    LOADING = 4
    ARRIVING = 5
    """It is fetching the last few rounds, and asks the next to wait for it."""
    CLOSING = 6


class Goal(IntEnum):
    """A round has the highest goal of its members."""

    STEP = 0
    EVALUATE = 1
    FINISH = 2


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    """Every decision is a function of the peers' latest statuses, so none needs an event."""

    activity: ReplicaActivity = ReplicaActivity.AWAY
    goal: Goal = Goal.STEP
    serial: int = 0
    """It rises whenever the peer leaves a plan or stops being ready. A plan names one serial."""
    stage: int | None = None
    is_pinned: bool = False
    history: History | None = None
    """It holds its stage as of this."""
    round_id: bytes = b""
    """This plan's round is the last that it has seen through."""
    prepared_id: bytes = b""
    """It holds its part of this plan's result, which others may have committed."""
    plan_id: bytes = b""
    """It is in this plan, or still has the work that it did there."""
    unstarted: tuple[int, ...] = ()
    """It has not begun these of its micro-batches in that plan, which has broken."""
    reductions: int = 0
    """It is ready for so many of its plan's reductions."""
    is_stuck: bool = False
    is_gathering: bool = False
    unlinked: frozenset[PeerId] = frozenset()
    """It has no link to these members of its last plan."""
    acknowledged: frozenset[PeerId] = frozenset()
    """It knows that these are closing, and so will not count on them to hold its stage."""
    batch_rows: float = 0.0
    """Its batches have about so many rows. It has none to give if this is 0."""
    evaluation_batches: int = 0
    seconds: Mapping[int, float] = field(default_factory=dict)
    """A micro-batch has taken it this long, in each stage that it has held."""
    checkpoints: tuple[tuple[int, History], ...] = ()
    """Its folder has these stages, at these histories."""
    generation: int = 0
    """It has given a history up, so the next round must be of at least this generation."""
    has_seen_run: bool = False
    generator: str = ""
    """Peers draw the same numbers from one seed only if this is the same."""
    ties: Mapping[int, str] = field(default_factory=dict)
    """It says how each of its tied weights is trained."""
    failure: str = ""
    """Its stage has raised this."""
    evaluated: History | None = None
    losses: tuple[float, ...] = ()
    """These are the results of the evaluations at `evaluated`, in order."""

    @property
    def is_in_plan(self) -> bool:
        return self.activity in (ReplicaActivity.WORKING, ReplicaActivity.COMMITTING)

    @property
    def is_loading(self) -> bool:
        return self.activity in (ReplicaActivity.LOADING, ReplicaActivity.ARRIVING)

    @property
    def is_closing(self) -> bool:
        return self.activity is ReplicaActivity.CLOSING

    def encode(self) -> bytes:
        return StatusMessage(
            activity=self.activity,
            goal=self.goal,
            stage=self.stage,
            history=encode_history(self.history),
            unlinked=sorted(map(bytes, self.unlinked)),
            acknowledged=sorted(map(bytes, self.acknowledged)),
            unstarted=self.unstarted,
            seconds=self.seconds,
            checkpoints=[
                SavedStage(stage=s, history=encode_history(h)) for s, h in self.checkpoints
            ],
            ties=self.ties,
            evaluated=encode_history(self.evaluated),
            losses=self.losses,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        ).SerializeToString(deterministic=True)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `ProtocolError` if it is malformed."""
        message = parse_protobuf(StatusMessage, data)
        if not _is_within_limits(message):
            raise ProtocolError("its status in the pipeline is malformed")
        saved = ((each.stage, decode_history(each.history)) for each in message.checkpoints)
        return cls(
            activity=ReplicaActivity(message.activity),
            goal=Goal(message.goal),
            stage=message.stage if message.HasField("stage") else None,
            history=decode_history(message.history),
            unlinked=frozenset(map(decode_peer, message.unlinked)),
            acknowledged=frozenset(map(decode_peer, message.acknowledged)),
            unstarted=tuple(message.unstarted),
            seconds=dict(sorted(message.seconds.items())),
            checkpoints=tuple((stage, history) for stage, history in saved if history),
            ties=dict(message.ties),
            evaluated=decode_history(message.evaluated),
            losses=tuple(message.losses),
            **{name: getattr(message, name) for name in _PLAIN_FIELDS},
        )


Statuses: TypeAlias = Mapping[PeerId, ReplicaStatus]
"""It has those of the linked peers that share our settings, and our own, in the order of ids."""

_PLAIN_FIELDS = [
    each.name for each in fields(ReplicaStatus) if each.type in (bool, int, float, bytes, str)
]


def generation_of(history: History) -> int:
    """It rises when the run goes back, which may then come to the same steps again.

    A history's `stage`, which is no stage of a pipeline, holds it beside the bit for the run's end.
    """
    return history.stage // 2


def losses_at(step: int, statuses: Statuses) -> tuple[float, ...]:
    """Returns the results of the run's evaluations at that step, as far as any peer has them."""
    latest = max((generation_of(e.history) for e in statuses.values() if e.history), default=0)
    current = (
        each.losses
        for each in statuses.values()
        if each.evaluated and (each.evaluated.step, generation_of(each.evaluated)) == (step, latest)
    )
    return max(current, key=len, default=())


@lru_cache(limits.MAX_LISTED_CHECKPOINTS)
def encode_history(history: History | None) -> bytes:
    return b"" if history is None else serialize(history.to_tree())


@lru_cache(limits.MAX_LISTED_CHECKPOINTS)
def decode_history(data: bytes) -> History | None:
    return History.from_tree(deserialize(data)) if data else None


def decode_peer(data: bytes) -> PeerId:
    try:
        return PeerId(data)
    except UsageError as error:
        raise ProtocolError(str(error)) from None


def _is_within_limits(message: StatusMessage) -> bool:
    stages = [message.stage, *message.seconds, *(each.stage for each in message.checkpoints)]
    texts = [message.generator, message.failure, *message.ties.values()]
    return (
        message.activity < len(ReplicaActivity)
        and message.goal < len(Goal)
        and max(stages) < limits.MAX_STAGES
        and (message.batch_rows == 0 or 1 <= message.batch_rows < math.inf)
        and all(1e-9 <= each <= 1e9 for each in message.seconds.values())
        and message.evaluation_batches <= limits.MAX_MICRO_BATCHES
        and len(message.unstarted) <= limits.MAX_MICRO_BATCHES
        and message.generation < 2**60
        and len(message.checkpoints) <= limits.MAX_LISTED_CHECKPOINTS
        and len(message.losses) <= limits.MAX_EVALUATIONS
        and max(map(len, texts)) <= limits.MAX_TEXT_CHARACTERS
    )
