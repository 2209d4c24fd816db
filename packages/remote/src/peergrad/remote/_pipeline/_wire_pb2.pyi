from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SavedStage(_message.Message):
    __slots__ = ("stage", "history")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    stage: int
    history: bytes
    def __init__(self, stage: _Optional[int] = ..., history: _Optional[bytes] = ...) -> None: ...

class StatusMessage(_message.Message):
    __slots__ = ("activity", "goal", "serial", "stage", "is_pinned", "history", "round_id", "prepared_id", "plan_id", "reductions", "is_stuck", "is_gathering", "unlinked", "batch_rows", "evaluation_batches", "seconds", "checkpoints", "generation", "has_seen_run", "generator", "ties", "failure", "evaluated", "losses", "unstarted", "acknowledged")
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    class TiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    IS_PINNED_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    PREPARED_ID_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    REDUCTIONS_FIELD_NUMBER: _ClassVar[int]
    IS_STUCK_FIELD_NUMBER: _ClassVar[int]
    IS_GATHERING_FIELD_NUMBER: _ClassVar[int]
    UNLINKED_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_BATCHES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    HAS_SEEN_RUN_FIELD_NUMBER: _ClassVar[int]
    GENERATOR_FIELD_NUMBER: _ClassVar[int]
    TIES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    UNSTARTED_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    activity: int
    goal: int
    serial: int
    stage: int
    is_pinned: bool
    history: bytes
    round_id: bytes
    prepared_id: bytes
    plan_id: bytes
    reductions: int
    is_stuck: bool
    is_gathering: bool
    unlinked: _containers.RepeatedScalarFieldContainer[bytes]
    batch_rows: float
    evaluation_batches: int
    seconds: _containers.ScalarMap[int, float]
    checkpoints: _containers.RepeatedCompositeFieldContainer[SavedStage]
    generation: int
    has_seen_run: bool
    generator: str
    ties: _containers.ScalarMap[int, str]
    failure: str
    evaluated: bytes
    losses: _containers.RepeatedScalarFieldContainer[float]
    unstarted: _containers.RepeatedScalarFieldContainer[int]
    acknowledged: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, activity: _Optional[int] = ..., goal: _Optional[int] = ..., serial: _Optional[int] = ..., stage: _Optional[int] = ..., is_pinned: bool = ..., history: _Optional[bytes] = ..., round_id: _Optional[bytes] = ..., prepared_id: _Optional[bytes] = ..., plan_id: _Optional[bytes] = ..., reductions: _Optional[int] = ..., is_stuck: bool = ..., is_gathering: bool = ..., unlinked: _Optional[_Iterable[bytes]] = ..., batch_rows: _Optional[float] = ..., evaluation_batches: _Optional[int] = ..., seconds: _Optional[_Mapping[int, float]] = ..., checkpoints: _Optional[_Iterable[_Union[SavedStage, _Mapping]]] = ..., generation: _Optional[int] = ..., has_seen_run: bool = ..., generator: _Optional[str] = ..., ties: _Optional[_Mapping[int, str]] = ..., failure: _Optional[str] = ..., evaluated: _Optional[bytes] = ..., losses: _Optional[_Iterable[float]] = ..., unstarted: _Optional[_Iterable[int]] = ..., acknowledged: _Optional[_Iterable[bytes]] = ...) -> None: ...

class PlanMessage(_message.Message):
    __slots__ = ("id", "attempt", "revises", "history", "goal", "generation", "members", "seconds", "mover", "destination")
    class Member(_message.Message):
        __slots__ = ("peer", "stage", "serial", "generator", "micro_batches")
        PEER_FIELD_NUMBER: _ClassVar[int]
        STAGE_FIELD_NUMBER: _ClassVar[int]
        SERIAL_FIELD_NUMBER: _ClassVar[int]
        GENERATOR_FIELD_NUMBER: _ClassVar[int]
        MICRO_BATCHES_FIELD_NUMBER: _ClassVar[int]
        peer: bytes
        stage: int
        serial: int
        generator: str
        micro_batches: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, peer: _Optional[bytes] = ..., stage: _Optional[int] = ..., serial: _Optional[int] = ..., generator: _Optional[str] = ..., micro_batches: _Optional[_Iterable[int]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REVISES_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOVER_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    attempt: bytes
    revises: bytes
    history: bytes
    goal: int
    generation: int
    members: _containers.RepeatedCompositeFieldContainer[PlanMessage.Member]
    seconds: float
    mover: bytes
    destination: int
    def __init__(self, id: _Optional[bytes] = ..., attempt: _Optional[bytes] = ..., revises: _Optional[bytes] = ..., history: _Optional[bytes] = ..., goal: _Optional[int] = ..., generation: _Optional[int] = ..., members: _Optional[_Iterable[_Union[PlanMessage.Member, _Mapping]]] = ..., seconds: _Optional[float] = ..., mover: _Optional[bytes] = ..., destination: _Optional[int] = ...) -> None: ...

class ParcelHeader(_message.Message):
    __slots__ = ("attempt", "micro_batch", "is_backward", "differentiable", "rows")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    IS_BACKWARD_FIELD_NUMBER: _ClassVar[int]
    DIFFERENTIABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    attempt: bytes
    micro_batch: int
    is_backward: bool
    differentiable: _containers.RepeatedScalarFieldContainer[int]
    rows: int
    def __init__(self, attempt: _Optional[bytes] = ..., micro_batch: _Optional[int] = ..., is_backward: bool = ..., differentiable: _Optional[_Iterable[int]] = ..., rows: _Optional[int] = ...) -> None: ...

class MemberReport(_message.Message):
    __slots__ = ("counted", "samples", "weight", "weighted_loss", "norm", "proposal", "wants_save", "saved", "digest")
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_LOSS_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    WANTS_SAVE_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    counted: _containers.RepeatedScalarFieldContainer[int]
    samples: int
    weight: float
    weighted_loss: float
    norm: float
    proposal: bytes
    wants_save: bool
    saved: _containers.RepeatedScalarFieldContainer[bytes]
    digest: bytes
    def __init__(self, counted: _Optional[_Iterable[int]] = ..., samples: _Optional[int] = ..., weight: _Optional[float] = ..., weighted_loss: _Optional[float] = ..., norm: _Optional[float] = ..., proposal: _Optional[bytes] = ..., wants_save: bool = ..., saved: _Optional[_Iterable[bytes]] = ..., digest: _Optional[bytes] = ...) -> None: ...
