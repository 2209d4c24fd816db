from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Contact(_message.Message):
    __slots__ = ("peer_id", "addresses")
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    peer_id: bytes
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, peer_id: _Optional[bytes] = ..., addresses: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("subkey", "version", "writer", "value", "ttl", "guard_ttl")
    SUBKEY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    GUARD_TTL_FIELD_NUMBER: _ClassVar[int]
    subkey: bytes
    version: int
    writer: bytes
    value: bytes
    ttl: float
    guard_ttl: float
    def __init__(self, subkey: _Optional[bytes] = ..., version: _Optional[int] = ..., writer: _Optional[bytes] = ..., value: _Optional[bytes] = ..., ttl: _Optional[float] = ..., guard_ttl: _Optional[float] = ...) -> None: ...

class FindRequest(_message.Message):
    __slots__ = ("sender_addresses", "position", "want", "subkey")
    class Want(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CONTACTS: _ClassVar[FindRequest.Want]
        VERSION: _ClassVar[FindRequest.Want]
        VALUE: _ClassVar[FindRequest.Want]
        SUBKEYS: _ClassVar[FindRequest.Want]
    CONTACTS: FindRequest.Want
    VERSION: FindRequest.Want
    VALUE: FindRequest.Want
    SUBKEYS: FindRequest.Want
    SENDER_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    WANT_FIELD_NUMBER: _ClassVar[int]
    SUBKEY_FIELD_NUMBER: _ClassVar[int]
    sender_addresses: _containers.RepeatedScalarFieldContainer[bytes]
    position: bytes
    want: FindRequest.Want
    subkey: bytes
    def __init__(self, sender_addresses: _Optional[_Iterable[bytes]] = ..., position: _Optional[bytes] = ..., want: _Optional[_Union[FindRequest.Want, str]] = ..., subkey: _Optional[bytes] = ...) -> None: ...

class FindReply(_message.Message):
    __slots__ = ("sender_addresses", "nearest", "entries")
    SENDER_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    NEAREST_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    sender_addresses: _containers.RepeatedScalarFieldContainer[bytes]
    nearest: _containers.RepeatedCompositeFieldContainer[Contact]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    def __init__(self, sender_addresses: _Optional[_Iterable[bytes]] = ..., nearest: _Optional[_Iterable[_Union[Contact, _Mapping]]] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ...) -> None: ...

class StoreRequest(_message.Message):
    __slots__ = ("position", "entries")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    position: bytes
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    def __init__(self, position: _Optional[bytes] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ...) -> None: ...

class StoreReply(_message.Message):
    __slots__ = ("outcomes",)
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STORED: _ClassVar[StoreReply.Outcome]
        SUPERSEDED: _ClassVar[StoreReply.Outcome]
        FULL: _ClassVar[StoreReply.Outcome]
    STORED: StoreReply.Outcome
    SUPERSEDED: StoreReply.Outcome
    FULL: StoreReply.Outcome
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedScalarFieldContainer[StoreReply.Outcome]
    def __init__(self, outcomes: _Optional[_Iterable[_Union[StoreReply.Outcome, str]]] = ...) -> None: ...
