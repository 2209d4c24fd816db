from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Contact(_message.Message):
    __slots__ = ("peer_id", "addresses", "instance")
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    peer_id: bytes
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    instance: int
    def __init__(self, peer_id: _Optional[bytes] = ..., addresses: _Optional[_Iterable[bytes]] = ..., instance: _Optional[int] = ...) -> None: ...

class Ownership(_message.Message):
    __slots__ = ("owner", "lifetime", "signature")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    owner: bytes
    lifetime: float
    signature: bytes
    def __init__(self, owner: _Optional[bytes] = ..., lifetime: _Optional[float] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("subkey", "version", "writer", "ownership", "value", "ttl", "guard_ttl")
    SUBKEY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    OWNERSHIP_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    GUARD_TTL_FIELD_NUMBER: _ClassVar[int]
    subkey: bytes
    version: int
    writer: bytes
    ownership: Ownership
    value: bytes
    ttl: float
    guard_ttl: float
    def __init__(self, subkey: _Optional[bytes] = ..., version: _Optional[int] = ..., writer: _Optional[bytes] = ..., ownership: _Optional[_Union[Ownership, _Mapping]] = ..., value: _Optional[bytes] = ..., ttl: _Optional[float] = ..., guard_ttl: _Optional[float] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("want", "position", "subkey")
    class Want(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CONTACTS: _ClassVar[Query.Want]
        VERSIONS: _ClassVar[Query.Want]
        VALUE: _ClassVar[Query.Want]
        SUBKEYS: _ClassVar[Query.Want]
        DIGEST: _ClassVar[Query.Want]
        NOTHING: _ClassVar[Query.Want]
    CONTACTS: Query.Want
    VERSIONS: Query.Want
    VALUE: Query.Want
    SUBKEYS: Query.Want
    DIGEST: Query.Want
    NOTHING: Query.Want
    WANT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SUBKEY_FIELD_NUMBER: _ClassVar[int]
    want: Query.Want
    position: bytes
    subkey: bytes
    def __init__(self, want: _Optional[_Union[Query.Want, str]] = ..., position: _Optional[bytes] = ..., subkey: _Optional[bytes] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("nearest", "entries", "digest")
    NEAREST_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    nearest: _containers.RepeatedScalarFieldContainer[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    digest: bytes
    def __init__(self, nearest: _Optional[_Iterable[int]] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., digest: _Optional[bytes] = ...) -> None: ...

class FindRequest(_message.Message):
    __slots__ = ("sender", "queries")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    sender: bytes
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    def __init__(self, sender: _Optional[bytes] = ..., queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ...) -> None: ...

class FindReply(_message.Message):
    __slots__ = ("sender", "answers", "contacts")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    CONTACTS_FIELD_NUMBER: _ClassVar[int]
    sender: bytes
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    contacts: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, sender: _Optional[bytes] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., contacts: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("key", "entry", "placement")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    entry: Entry
    placement: int
    def __init__(self, key: _Optional[bytes] = ..., entry: _Optional[_Union[Entry, _Mapping]] = ..., placement: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("outcome", "reason")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INVALID: _ClassVar[Receipt.Outcome]
        STORED: _ClassVar[Receipt.Outcome]
        SUPERSEDED: _ClassVar[Receipt.Outcome]
        FULL: _ClassVar[Receipt.Outcome]
    INVALID: Receipt.Outcome
    STORED: Receipt.Outcome
    SUPERSEDED: Receipt.Outcome
    FULL: Receipt.Outcome
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    outcome: Receipt.Outcome
    reason: str
    def __init__(self, outcome: _Optional[_Union[Receipt.Outcome, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class StoreRequest(_message.Message):
    __slots__ = ("sender", "writes")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    sender: bytes
    writes: _containers.RepeatedCompositeFieldContainer[Write]
    def __init__(self, sender: _Optional[bytes] = ..., writes: _Optional[_Iterable[_Union[Write, _Mapping]]] = ...) -> None: ...

class StoreReply(_message.Message):
    __slots__ = ("sender", "receipts")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    sender: bytes
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    def __init__(self, sender: _Optional[bytes] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ...) -> None: ...
