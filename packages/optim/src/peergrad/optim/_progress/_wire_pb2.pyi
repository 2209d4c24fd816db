from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class StatusMessage(_message.Message):
    __slots__ = ("phase", "config_digest", "ticket", "step", "total_samples", "digest", "lineage", "is_restored", "outworked", "empty_rounds", "stage", "ready_samples", "is_stale", "follows", "needs_round", "toward", "samples", "batches", "offered_samples", "next_report_at", "batch_size", "samples_per_second", "target_samples", "is_helper", "is_idle")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    IS_RESTORED_FIELD_NUMBER: _ClassVar[int]
    OUTWORKED_FIELD_NUMBER: _ClassVar[int]
    EMPTY_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    READY_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    IS_STALE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_ROUND_FIELD_NUMBER: _ClassVar[int]
    TOWARD_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    OFFERED_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    NEXT_REPORT_AT_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    TARGET_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    IS_HELPER_FIELD_NUMBER: _ClassVar[int]
    IS_IDLE_FIELD_NUMBER: _ClassVar[int]
    phase: int
    config_digest: bytes
    ticket: int
    step: int
    total_samples: int
    digest: bytes
    lineage: bytes
    is_restored: bool
    outworked: bytes
    empty_rounds: int
    stage: int
    ready_samples: int
    is_stale: bool
    follows: str
    needs_round: bool
    toward: int
    samples: int
    batches: int
    offered_samples: int
    next_report_at: int
    batch_size: int
    samples_per_second: float
    target_samples: int
    is_helper: bool
    is_idle: bool
    def __init__(self, phase: _Optional[int] = ..., config_digest: _Optional[bytes] = ..., ticket: _Optional[int] = ..., step: _Optional[int] = ..., total_samples: _Optional[int] = ..., digest: _Optional[bytes] = ..., lineage: _Optional[bytes] = ..., is_restored: bool = ..., outworked: _Optional[bytes] = ..., empty_rounds: _Optional[int] = ..., stage: _Optional[int] = ..., ready_samples: _Optional[int] = ..., is_stale: bool = ..., follows: _Optional[str] = ..., needs_round: bool = ..., toward: _Optional[int] = ..., samples: _Optional[int] = ..., batches: _Optional[int] = ..., offered_samples: _Optional[int] = ..., next_report_at: _Optional[int] = ..., batch_size: _Optional[int] = ..., samples_per_second: _Optional[float] = ..., target_samples: _Optional[int] = ..., is_helper: bool = ..., is_idle: bool = ...) -> None: ...
