from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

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

class StageReport(_message.Message):
    __slots__ = ("stages", "stage", "queued", "seconds_per_batch", "utilization", "is_paused", "vacant")
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_PER_BATCH_FIELD_NUMBER: _ClassVar[int]
    UTILIZATION_FIELD_NUMBER: _ClassVar[int]
    IS_PAUSED_FIELD_NUMBER: _ClassVar[int]
    VACANT_FIELD_NUMBER: _ClassVar[int]
    stages: int
    stage: int
    queued: int
    seconds_per_batch: float
    utilization: float
    is_paused: bool
    vacant: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, stages: _Optional[int] = ..., stage: _Optional[int] = ..., queued: _Optional[int] = ..., seconds_per_batch: _Optional[float] = ..., utilization: _Optional[float] = ..., is_paused: bool = ..., vacant: _Optional[_Iterable[int]] = ...) -> None: ...

class Bulletin(_message.Message):
    __slots__ = ("name", "values", "contributed_samples", "relayed_links", "rounds", "min_peers", "finished", "pipeline")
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
    MIN_PEERS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.ScalarMap[str, float]
    contributed_samples: int
    relayed_links: int
    rounds: _containers.RepeatedCompositeFieldContainer[RoundReport]
    min_peers: int
    finished: bool
    pipeline: StageReport
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Mapping[str, float]] = ..., contributed_samples: _Optional[int] = ..., relayed_links: _Optional[int] = ..., rounds: _Optional[_Iterable[_Union[RoundReport, _Mapping]]] = ..., min_peers: _Optional[int] = ..., finished: bool = ..., pipeline: _Optional[_Union[StageReport, _Mapping]] = ...) -> None: ...

class SignedBulletin(_message.Message):
    __slots__ = ("bulletin", "signature")
    BULLETIN_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    bulletin: bytes
    signature: bytes
    def __init__(self, bulletin: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...
