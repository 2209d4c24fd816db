from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CommitMessage(_message.Message):
    __slots__ = ("round_id", "kind", "digest", "committed", "decided_by", "reason", "culprit")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REPORT: _ClassVar[CommitMessage.Kind]
        PROPOSE: _ClassVar[CommitMessage.Kind]
        VETO: _ClassVar[CommitMessage.Kind]
        QUERY: _ClassVar[CommitMessage.Kind]
        UNDECIDED: _ClassVar[CommitMessage.Kind]
        ASK: _ClassVar[CommitMessage.Kind]
        VERDICT: _ClassVar[CommitMessage.Kind]
    REPORT: CommitMessage.Kind
    PROPOSE: CommitMessage.Kind
    VETO: CommitMessage.Kind
    QUERY: CommitMessage.Kind
    UNDECIDED: CommitMessage.Kind
    ASK: CommitMessage.Kind
    VERDICT: CommitMessage.Kind
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    DECIDED_BY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CULPRIT_FIELD_NUMBER: _ClassVar[int]
    round_id: str
    kind: CommitMessage.Kind
    digest: bytes
    committed: bool
    decided_by: int
    reason: str
    culprit: bytes
    def __init__(self, round_id: _Optional[str] = ..., kind: _Optional[_Union[CommitMessage.Kind, str]] = ..., digest: _Optional[bytes] = ..., committed: bool = ..., decided_by: _Optional[int] = ..., reason: _Optional[str] = ..., culprit: _Optional[bytes] = ...) -> None: ...
