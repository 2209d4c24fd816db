from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Peer(_message.Message):
    __slots__ = ("id", "addresses")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, id: _Optional[bytes] = ..., addresses: _Optional[_Iterable[bytes]] = ...) -> None: ...

class AutoNat(_message.Message):
    __slots__ = ("type", "dial", "response")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DIAL: _ClassVar[AutoNat.Type]
        DIAL_RESPONSE: _ClassVar[AutoNat.Type]
    DIAL: AutoNat.Type
    DIAL_RESPONSE: AutoNat.Type
    class Dial(_message.Message):
        __slots__ = ("peer",)
        PEER_FIELD_NUMBER: _ClassVar[int]
        peer: Peer
        def __init__(self, peer: _Optional[_Union[Peer, _Mapping]] = ...) -> None: ...
    class Response(_message.Message):
        __slots__ = ("status", "text", "address")
        STATUS_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        status: int
        text: str
        address: bytes
        def __init__(self, status: _Optional[int] = ..., text: _Optional[str] = ..., address: _Optional[bytes] = ...) -> None: ...
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DIAL_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    type: AutoNat.Type
    dial: AutoNat.Dial
    response: AutoNat.Response
    def __init__(self, type: _Optional[_Union[AutoNat.Type, str]] = ..., dial: _Optional[_Union[AutoNat.Dial, _Mapping]] = ..., response: _Optional[_Union[AutoNat.Response, _Mapping]] = ...) -> None: ...

class Reservation(_message.Message):
    __slots__ = ("expires_at", "addresses")
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    expires_at: int
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, expires_at: _Optional[int] = ..., addresses: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Limit(_message.Message):
    __slots__ = ("seconds", "size")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    seconds: int
    size: int
    def __init__(self, seconds: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Hop(_message.Message):
    __slots__ = ("type", "peer", "reservation", "limit", "status")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RESERVE: _ClassVar[Hop.Type]
        CONNECT: _ClassVar[Hop.Type]
        STATUS: _ClassVar[Hop.Type]
    RESERVE: Hop.Type
    CONNECT: Hop.Type
    STATUS: Hop.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    type: Hop.Type
    peer: Peer
    reservation: Reservation
    limit: Limit
    status: int
    def __init__(self, type: _Optional[_Union[Hop.Type, str]] = ..., peer: _Optional[_Union[Peer, _Mapping]] = ..., reservation: _Optional[_Union[Reservation, _Mapping]] = ..., limit: _Optional[_Union[Limit, _Mapping]] = ..., status: _Optional[int] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ("type", "peer", "limit", "status")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CONNECT: _ClassVar[Stop.Type]
        STATUS: _ClassVar[Stop.Type]
    CONNECT: Stop.Type
    STATUS: Stop.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    type: Stop.Type
    peer: Peer
    limit: Limit
    status: int
    def __init__(self, type: _Optional[_Union[Stop.Type, str]] = ..., peer: _Optional[_Union[Peer, _Mapping]] = ..., limit: _Optional[_Union[Limit, _Mapping]] = ..., status: _Optional[int] = ...) -> None: ...

class HolePunch(_message.Message):
    __slots__ = ("type", "addresses")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CONNECT: _ClassVar[HolePunch.Type]
        SYNC: _ClassVar[HolePunch.Type]
    CONNECT: HolePunch.Type
    SYNC: HolePunch.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    type: HolePunch.Type
    addresses: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, type: _Optional[_Union[HolePunch.Type, str]] = ..., addresses: _Optional[_Iterable[bytes]] = ...) -> None: ...
