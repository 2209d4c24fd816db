from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class UploadHeader(_message.Message):
    __slots__ = ("round_id", "plan", "schema", "weight", "skip_reason", "norm", "changed", "attachment")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SKIP_REASON_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    round_id: str
    plan: bytes
    schema: bytes
    weight: float
    skip_reason: str
    norm: float
    changed: bytes
    attachment: bytes
    def __init__(self, round_id: _Optional[str] = ..., plan: _Optional[bytes] = ..., schema: _Optional[bytes] = ..., weight: _Optional[float] = ..., skip_reason: _Optional[str] = ..., norm: _Optional[float] = ..., changed: _Optional[bytes] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("skip_reason",)
    SKIP_REASON_FIELD_NUMBER: _ClassVar[int]
    skip_reason: str
    def __init__(self, skip_reason: _Optional[str] = ...) -> None: ...
