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
    __slots__ = ("step", "samples", "digest")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    step: int
    samples: int
    digest: bytes
    def __init__(self, step: _Optional[int] = ..., samples: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("phase", "history", "samples", "next_report_at", "batch_size", "samples_per_second")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ARRIVING: _ClassVar[Status.Phase]
        LOADING: _ClassVar[Status.Phase]
        ACCUMULATING: _ClassVar[Status.Phase]
        READY: _ClassVar[Status.Phase]
    ARRIVING: Status.Phase
    LOADING: Status.Phase
    ACCUMULATING: Status.Phase
    READY: Status.Phase
    PHASE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    NEXT_REPORT_AT_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    phase: Status.Phase
    history: History
    samples: int
    next_report_at: int
    batch_size: int
    samples_per_second: float
    def __init__(self, phase: _Optional[_Union[Status.Phase, str]] = ..., history: _Optional[_Union[History, _Mapping]] = ..., samples: _Optional[int] = ..., next_report_at: _Optional[int] = ..., batch_size: _Optional[int] = ..., samples_per_second: _Optional[float] = ...) -> None: ...

class SnapshotHeader(_message.Message):
    __slots__ = ("history", "strategy", "skeleton", "trainable")
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    SKELETON_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    history: History
    strategy: str
    skeleton: bytes
    trainable: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, history: _Optional[_Union[History, _Mapping]] = ..., strategy: _Optional[str] = ..., skeleton: _Optional[bytes] = ..., trainable: _Optional[_Iterable[bool]] = ...) -> None: ...
