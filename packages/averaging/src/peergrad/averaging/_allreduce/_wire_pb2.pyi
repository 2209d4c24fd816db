from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HeaderMessage(_message.Message):
    __slots__ = ("header", "confirmation")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    header: UploadHeader
    confirmation: Confirmation
    def __init__(self, header: _Optional[_Union[UploadHeader, _Mapping]] = ..., confirmation: _Optional[_Union[Confirmation, _Mapping]] = ...) -> None: ...

class UploadHeader(_message.Message):
    __slots__ = ("round_id", "search_id", "plan", "schema", "weight", "skip_reason", "norm", "changed", "attachment", "values")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    SEARCH_ID_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SKIP_REASON_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    round_id: str
    search_id: int
    plan: bytes
    schema: bytes
    weight: float
    skip_reason: str
    norm: float
    changed: bytes
    attachment: bytes
    values: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, round_id: _Optional[str] = ..., search_id: _Optional[int] = ..., plan: _Optional[bytes] = ..., schema: _Optional[bytes] = ..., weight: _Optional[float] = ..., skip_reason: _Optional[str] = ..., norm: _Optional[float] = ..., changed: _Optional[bytes] = ..., attachment: _Optional[bytes] = ..., values: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("skip_reason", "round_id")
    SKIP_REASON_FIELD_NUMBER: _ClassVar[int]
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    skip_reason: str
    round_id: str
    def __init__(self, skip_reason: _Optional[str] = ..., round_id: _Optional[str] = ...) -> None: ...
