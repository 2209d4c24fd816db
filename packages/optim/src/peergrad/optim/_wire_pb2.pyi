from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class History(_message.Message):
    __slots__ = ("step", "samples", "digest", "lineage")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    step: int
    samples: int
    digest: bytes
    lineage: bytes
    def __init__(self, step: _Optional[int] = ..., samples: _Optional[int] = ..., digest: _Optional[bytes] = ..., lineage: _Optional[bytes] = ...) -> None: ...

class Pace(_message.Message):
    __slots__ = ("toward", "samples", "next_report_at", "batch_size", "samples_per_second", "target_samples", "is_helper", "batches", "offered_samples")
    TOWARD_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    NEXT_REPORT_AT_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    TARGET_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    IS_HELPER_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    OFFERED_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    toward: int
    samples: int
    next_report_at: int
    batch_size: int
    samples_per_second: float
    target_samples: int
    is_helper: bool
    batches: int
    offered_samples: int
    def __init__(self, toward: _Optional[int] = ..., samples: _Optional[int] = ..., next_report_at: _Optional[int] = ..., batch_size: _Optional[int] = ..., samples_per_second: _Optional[float] = ..., target_samples: _Optional[int] = ..., is_helper: bool = ..., batches: _Optional[int] = ..., offered_samples: _Optional[int] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("phase", "kind", "history", "pace", "ready_samples", "is_stale", "sketch_id", "ticket", "is_restored", "outworked")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ARRIVING: _ClassVar[Status.Phase]
        LOADING: _ClassVar[Status.Phase]
        REPLAYING: _ClassVar[Status.Phase]
        ACCUMULATING: _ClassVar[Status.Phase]
        READY: _ClassVar[Status.Phase]
        WATCHING: _ClassVar[Status.Phase]
        REPORTING: _ClassVar[Status.Phase]
    ARRIVING: Status.Phase
    LOADING: Status.Phase
    REPLAYING: Status.Phase
    ACCUMULATING: Status.Phase
    READY: Status.Phase
    WATCHING: Status.Phase
    REPORTING: Status.Phase
    PHASE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    READY_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    IS_STALE_FIELD_NUMBER: _ClassVar[int]
    SKETCH_ID_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    IS_RESTORED_FIELD_NUMBER: _ClassVar[int]
    OUTWORKED_FIELD_NUMBER: _ClassVar[int]
    phase: Status.Phase
    kind: bytes
    history: History
    pace: Pace
    ready_samples: int
    is_stale: bool
    sketch_id: str
    ticket: int
    is_restored: bool
    outworked: bytes
    def __init__(self, phase: _Optional[_Union[Status.Phase, str]] = ..., kind: _Optional[bytes] = ..., history: _Optional[_Union[History, _Mapping]] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ..., ready_samples: _Optional[int] = ..., is_stale: bool = ..., sketch_id: _Optional[str] = ..., ticket: _Optional[int] = ..., is_restored: bool = ..., outworked: _Optional[bytes] = ...) -> None: ...

class RoundReport(_message.Message):
    __slots__ = ("step", "id", "samples", "contributors", "own_samples", "excluded", "attempts", "seconds", "bytes_sent", "bytes_received")
    class ExcludedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTORS_FIELD_NUMBER: _ClassVar[int]
    OWN_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    step: int
    id: str
    samples: int
    contributors: int
    own_samples: int
    excluded: _containers.ScalarMap[str, str]
    attempts: int
    seconds: _containers.ScalarMap[str, float]
    bytes_sent: int
    bytes_received: int
    def __init__(self, step: _Optional[int] = ..., id: _Optional[str] = ..., samples: _Optional[int] = ..., contributors: _Optional[int] = ..., own_samples: _Optional[int] = ..., excluded: _Optional[_Mapping[str, str]] = ..., attempts: _Optional[int] = ..., seconds: _Optional[_Mapping[str, float]] = ..., bytes_sent: _Optional[int] = ..., bytes_received: _Optional[int] = ...) -> None: ...

class Bulletin(_message.Message):
    __slots__ = ("name", "values", "contributed_samples", "relayed_links", "rounds")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTED_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    RELAYED_LINKS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.ScalarMap[str, float]
    contributed_samples: int
    relayed_links: int
    rounds: _containers.RepeatedCompositeFieldContainer[RoundReport]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Mapping[str, float]] = ..., contributed_samples: _Optional[int] = ..., relayed_links: _Optional[int] = ..., rounds: _Optional[_Iterable[_Union[RoundReport, _Mapping]]] = ...) -> None: ...

class SignedBulletin(_message.Message):
    __slots__ = ("bulletin", "signature")
    BULLETIN_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    bulletin: bytes
    signature: bytes
    def __init__(self, bulletin: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...
