from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Control(_message.Message):
    __slots__ = ("offer", "idle", "busy", "invitation", "refusal", "commit", "turn")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    INVITATION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    offer: Offer
    idle: Idle
    busy: Busy
    invitation: Invitation
    refusal: Refusal
    commit: CommitMessage
    turn: int
    def __init__(self, offer: _Optional[_Union[Offer, _Mapping]] = ..., idle: _Optional[_Union[Idle, _Mapping]] = ..., busy: _Optional[_Union[Busy, _Mapping]] = ..., invitation: _Optional[_Union[Invitation, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., commit: _Optional[_Union[CommitMessage, _Mapping]] = ..., turn: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("ticket", "topic", "terms", "min_peers", "weight", "metadata", "addresses", "avoided", "bandwidth", "measured", "line", "stray", "swarm_size", "hidden")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    MIN_PEERS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    AVOIDED_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    STRAY_FIELD_NUMBER: _ClassVar[int]
    SWARM_SIZE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    topic: str
    terms: bytes
    min_peers: int
    weight: float
    metadata: bytes
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    avoided: _containers.RepeatedScalarFieldContainer[bytes]
    bandwidth: float
    measured: bool
    line: str
    stray: bool
    swarm_size: int
    hidden: bool
    def __init__(self, ticket: _Optional[int] = ..., topic: _Optional[str] = ..., terms: _Optional[bytes] = ..., min_peers: _Optional[int] = ..., weight: _Optional[float] = ..., metadata: _Optional[bytes] = ..., addresses: _Optional[_Iterable[bytes]] = ..., avoided: _Optional[_Iterable[bytes]] = ..., bandwidth: _Optional[float] = ..., measured: bool = ..., line: _Optional[str] = ..., stray: bool = ..., swarm_size: _Optional[int] = ..., hidden: bool = ...) -> None: ...

class Idle(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Busy(_message.Message):
    __slots__ = ("topic",)
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    topic: str
    def __init__(self, topic: _Optional[str] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("peer_id", "ticket", "weight", "share", "metadata", "addresses")
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    peer_id: bytes
    ticket: int
    weight: float
    share: float
    metadata: bytes
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, peer_id: _Optional[bytes] = ..., ticket: _Optional[int] = ..., weight: _Optional[float] = ..., share: _Optional[float] = ..., metadata: _Optional[bytes] = ..., addresses: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Exclusion(_message.Message):
    __slots__ = ("peer_id", "reason")
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    peer_id: bytes
    reason: str
    def __init__(self, peer_id: _Optional[bytes] = ..., reason: _Optional[str] = ...) -> None: ...

class Invitation(_message.Message):
    __slots__ = ("round_id", "members", "excluded", "topic")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    round_id: str
    members: _containers.RepeatedCompositeFieldContainer[Member]
    excluded: _containers.RepeatedCompositeFieldContainer[Exclusion]
    topic: str
    def __init__(self, round_id: _Optional[str] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., excluded: _Optional[_Iterable[_Union[Exclusion, _Mapping]]] = ..., topic: _Optional[str] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("ticket", "reason", "mismatch")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MISMATCH_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    reason: str
    mismatch: bool
    def __init__(self, ticket: _Optional[int] = ..., reason: _Optional[str] = ..., mismatch: bool = ...) -> None: ...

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
