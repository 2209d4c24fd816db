"""Defines what a peer tells the run's observers about itself, and its signed form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from peergrad.optim._telemetry import _wire_pb2 as wire
from peergrad.p2p import Identity, PeerId, verify_signature
from peergrad.utils import ProtocolError, UsageError, require_name, serialize

MAX_VALUES = 32
MAX_ROUNDS = 64
MAX_PHASES = 16
MAX_STAGES = 256
MAX_REASON_CHARACTERS = 1000


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    """A peer gives this account of one of its rounds. From `own_samples` on, members differ."""

    step: int
    """The round led to this step."""
    id: str
    samples: int
    contributors: int
    """This many peers gave the round's `samples`."""
    excluded: Mapping[PeerId, str]
    """These peers were left out, for these reasons."""
    own_samples: int
    """This is the reporting peer's part of `samples`."""
    attempts: int
    seconds: Mapping[str, float]
    """They are by phase, as in `RoundResult`."""
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True, kw_only=True)
class StageReport:
    """A peer of a pipeline gives this account of its stage."""

    stages: int
    """The pipeline has this many."""
    stage: int | None
    """The peer holds this one, or is loading it."""
    queued: int
    """So many micro-batches have arrived, and wait for a pass."""
    seconds_per_batch: float
    """Both passes of a micro-batch take this long. It is 0 until they have been timed."""
    utilization: float
    """The peer spent this part of its last step in passes."""
    is_paused: bool
    """It is outside `step()`, or has been stuck in one piece of work."""
    vacant: tuple[int, ...]
    """As far as it knows, these stages have no replica."""


@dataclass(frozen=True, kw_only=True)
class Bulletin:
    """`peer_id` has signed this about itself. Its text is the peer's own, so escape it."""

    peer_id: PeerId
    name: str | None
    values: Mapping[str, float]
    """Each is the mean of what was published under its name at the latest step that had any."""
    contributed_samples: int
    """Rounds have counted this many of the peer's samples since it started."""
    relayed_links: int
    """It reaches this many of the run's other peers through a relay."""
    min_peers: int = 1
    """It takes no step among fewer peers."""
    finished: bool = False
    """It holds the final state of the run."""
    pipeline: StageReport | None = None
    """Only a peer of a `Pipeline` has it."""
    rounds: tuple[RoundReport, ...]
    """These came since its last bulletin. After a broken connection, some may come again."""


def sign(bulletin: wire.Bulletin, identity: Identity, run_id: str) -> wire.SignedBulletin:
    data = bulletin.SerializeToString()
    return wire.SignedBulletin(bulletin=data, signature=identity.sign(_to_sign(data, run_id)))


def verify(signed: wire.SignedBulletin, signer: PeerId, run_id: str) -> Bulletin:
    """Raises `ProtocolError` unless it is sound, and `signer` made it for this run."""
    if not verify_signature(signer, _to_sign(signed.bulletin, run_id), signed.signature):
        raise ProtocolError("its signature is wrong")
    try:
        return _parse(wire.Bulletin.FromString(signed.bulletin), signer)
    except (DecodeError, UsageError) as error:
        raise ProtocolError(str(error)) from None


def _to_sign(data: bytes, run_id: str) -> bytes:
    return serialize(["peergrad bulletin", run_id, data])


def _parse(message: wire.Bulletin, signer: PeerId) -> Bulletin:
    if len(message.values) > MAX_VALUES or len(message.rounds) > MAX_ROUNDS:
        raise ProtocolError("it has too many values or rounds")
    return Bulletin(
        peer_id=signer,
        name=require_name("its name", message.name) if message.name else None,
        values={
            require_name("a value's name", key): message.values[key]
            for key in sorted(message.values)
        },
        contributed_samples=message.contributed_samples,
        relayed_links=message.relayed_links,
        min_peers=message.min_peers,
        finished=message.finished,
        pipeline=_parse_stage(message.pipeline) if message.HasField("pipeline") else None,
        rounds=tuple(map(_parse_round, message.rounds)),
    )


def _parse_stage(message: wire.StageReport) -> StageReport:
    if not (
        max([message.stage, *message.vacant]) < message.stages <= MAX_STAGES
        and 0 <= message.seconds_per_batch < math.inf
        and 0 <= message.utilization <= 1
    ):
        raise ProtocolError("the account of its stage is malformed")
    return StageReport(
        stages=message.stages,
        stage=message.stage if message.HasField("stage") else None,
        queued=message.queued,
        seconds_per_batch=message.seconds_per_batch,
        utilization=message.utilization,
        is_paused=message.is_paused,
        vacant=tuple(sorted(set(message.vacant))),
    )


def _parse_round(message: wire.RoundReport) -> RoundReport:
    seconds = {require_name("a phase", phase): each for phase, each in message.seconds.items()}
    if len(seconds) > MAX_PHASES or not all(0 <= each < math.inf for each in seconds.values()):
        raise ProtocolError("a round's times are malformed")
    return RoundReport(
        step=message.step,
        id=require_name("a round's id", message.id),
        samples=message.samples,
        contributors=message.contributors,
        excluded={
            PeerId.parse(peer): message.excluded[peer][:MAX_REASON_CHARACTERS]
            for peer in sorted(message.excluded)
        },
        own_samples=message.own_samples,
        attempts=message.attempts,
        seconds=seconds,
        bytes_sent=message.bytes_sent,
        bytes_received=message.bytes_received,
    )
