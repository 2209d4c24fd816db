from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Availability(_message.Message):
    __slots__ = ("offer", "idle", "busy", "turn")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    offer: Offer
    idle: Idle
    busy: Busy
    turn: int
    def __init__(self, offer: _Optional[_Union[Offer, _Mapping]] = ..., idle: _Optional[_Union[Idle, _Mapping]] = ..., busy: _Optional[_Union[Busy, _Mapping]] = ..., turn: _Optional[int] = ...) -> None: ...

class LeaderAnswer(_message.Message):
    __slots__ = ("invitation", "refusal", "repeat_in_full")
    INVITATION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    REPEAT_IN_FULL_FIELD_NUMBER: _ClassVar[int]
    invitation: Invitation
    refusal: Refusal
    repeat_in_full: str
    def __init__(self, invitation: _Optional[_Union[Invitation, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., repeat_in_full: _Optional[str] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("search_id", "topic", "schema", "min_peers", "weight", "metadata", "addresses", "avoided", "bandwidth", "measured", "line", "off_grid", "swarm_size", "hidden", "wants_probe")
    SEARCH_ID_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    MIN_PEERS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    AVOIDED_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    OFF_GRID_FIELD_NUMBER: _ClassVar[int]
    SWARM_SIZE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    WANTS_PROBE_FIELD_NUMBER: _ClassVar[int]
    search_id: int
    topic: str
    schema: bytes
    min_peers: int
    weight: float
    metadata: bytes
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    avoided: _containers.RepeatedScalarFieldContainer[bytes]
    bandwidth: float
    measured: bool
    line: str
    off_grid: bool
    swarm_size: int
    hidden: bool
    wants_probe: bool
    def __init__(self, search_id: _Optional[int] = ..., topic: _Optional[str] = ..., schema: _Optional[bytes] = ..., min_peers: _Optional[int] = ..., weight: _Optional[float] = ..., metadata: _Optional[bytes] = ..., addresses: _Optional[_Iterable[bytes]] = ..., avoided: _Optional[_Iterable[bytes]] = ..., bandwidth: _Optional[float] = ..., measured: bool = ..., line: _Optional[str] = ..., off_grid: bool = ..., swarm_size: _Optional[int] = ..., hidden: bool = ..., wants_probe: bool = ...) -> None: ...

class Idle(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Busy(_message.Message):
    __slots__ = ("topic",)
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    topic: str
    def __init__(self, topic: _Optional[str] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("peer_id", "search_id", "weight", "share", "metadata", "addresses", "is_abridged")
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    SEARCH_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    IS_ABRIDGED_FIELD_NUMBER: _ClassVar[int]
    peer_id: bytes
    search_id: int
    weight: float
    share: float
    metadata: bytes
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    is_abridged: bool
    def __init__(self, peer_id: _Optional[bytes] = ..., search_id: _Optional[int] = ..., weight: _Optional[float] = ..., share: _Optional[float] = ..., metadata: _Optional[bytes] = ..., addresses: _Optional[_Iterable[bytes]] = ..., is_abridged: bool = ...) -> None: ...

class ExcludedPeer(_message.Message):
    __slots__ = ("peer_id", "reason")
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    peer_id: bytes
    reason: str
    def __init__(self, peer_id: _Optional[bytes] = ..., reason: _Optional[str] = ...) -> None: ...

class Invitation(_message.Message):
    __slots__ = ("round_id", "members", "excluded", "topic", "turn", "probed")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    PROBED_FIELD_NUMBER: _ClassVar[int]
    round_id: str
    members: _containers.RepeatedCompositeFieldContainer[Member]
    excluded: _containers.RepeatedCompositeFieldContainer[ExcludedPeer]
    topic: str
    turn: int
    probed: int
    def __init__(self, round_id: _Optional[str] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., excluded: _Optional[_Iterable[_Union[ExcludedPeer, _Mapping]]] = ..., topic: _Optional[str] = ..., turn: _Optional[int] = ..., probed: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("search_id", "reason", "mismatch")
    SEARCH_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MISMATCH_FIELD_NUMBER: _ClassVar[int]
    search_id: int
    reason: str
    mismatch: bool
    def __init__(self, search_id: _Optional[int] = ..., reason: _Optional[str] = ..., mismatch: bool = ...) -> None: ...
