from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Upload(_message.Message):
    __slots__ = ("round_id", "plan", "terms", "weight", "excuse", "norm", "changed")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    EXCUSE_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    round_id: str
    plan: bytes
    terms: bytes
    weight: float
    excuse: str
    norm: float
    changed: bytes
    def __init__(self, round_id: _Optional[str] = ..., plan: _Optional[bytes] = ..., terms: _Optional[bytes] = ..., weight: _Optional[float] = ..., excuse: _Optional[str] = ..., norm: _Optional[float] = ..., changed: _Optional[bytes] = ...) -> None: ...

class Confirmation(_message.Message):
    __slots__ = ("excuse",)
    EXCUSE_FIELD_NUMBER: _ClassVar[int]
    excuse: str
    def __init__(self, excuse: _Optional[str] = ...) -> None: ...
