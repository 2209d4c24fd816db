from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Key(_message.Message):
    __slots__ = ("type", "data")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    type: int
    data: bytes
    def __init__(self, type: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class NoiseExtensions(_message.Message):
    __slots__ = ("stream_muxers", "instance")
    STREAM_MUXERS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    stream_muxers: _containers.RepeatedScalarFieldContainer[str]
    instance: bytes
    def __init__(self, stream_muxers: _Optional[_Iterable[str]] = ..., instance: _Optional[bytes] = ...) -> None: ...

class NoisePayload(_message.Message):
    __slots__ = ("identity_key", "identity_signature", "extensions")
    IDENTITY_KEY_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    EXTENSIONS_FIELD_NUMBER: _ClassVar[int]
    identity_key: bytes
    identity_signature: bytes
    extensions: NoiseExtensions
    def __init__(self, identity_key: _Optional[bytes] = ..., identity_signature: _Optional[bytes] = ..., extensions: _Optional[_Union[NoiseExtensions, _Mapping]] = ...) -> None: ...

class Identify(_message.Message):
    __slots__ = ("public_key", "listen_addresses", "protocols", "observed_address", "protocol_version", "agent_version")
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    LISTEN_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PROTOCOLS_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    AGENT_VERSION_FIELD_NUMBER: _ClassVar[int]
    public_key: bytes
    listen_addresses: _containers.RepeatedScalarFieldContainer[bytes]
    protocols: _containers.RepeatedScalarFieldContainer[str]
    observed_address: bytes
    protocol_version: str
    agent_version: str
    def __init__(self, public_key: _Optional[bytes] = ..., listen_addresses: _Optional[_Iterable[bytes]] = ..., protocols: _Optional[_Iterable[str]] = ..., observed_address: _Optional[bytes] = ..., protocol_version: _Optional[str] = ..., agent_version: _Optional[str] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("method", "timeout")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    method: str
    timeout: float
    def __init__(self, method: _Optional[str] = ..., timeout: _Optional[float] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Admittance(_message.Message):
    __slots__ = ("verdict", "reason", "proof_of_secret", "credentials", "extent")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REFUSED: _ClassVar[Admittance.Verdict]
        ADMITTED: _ClassVar[Admittance.Verdict]
        IDENTITY_IN_USE: _ClassVar[Admittance.Verdict]
        FULL: _ClassVar[Admittance.Verdict]
    REFUSED: Admittance.Verdict
    ADMITTED: Admittance.Verdict
    IDENTITY_IN_USE: Admittance.Verdict
    FULL: Admittance.Verdict
    class Extent(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSTATED: _ClassVar[Admittance.Extent]
        LOOPBACK: _ClassVar[Admittance.Extent]
        BEYOND: _ClassVar[Admittance.Extent]
    UNSTATED: Admittance.Extent
    LOOPBACK: Admittance.Extent
    BEYOND: Admittance.Extent
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    PROOF_OF_SECRET_FIELD_NUMBER: _ClassVar[int]
    CREDENTIALS_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    verdict: Admittance.Verdict
    reason: str
    proof_of_secret: bytes
    credentials: bytes
    extent: Admittance.Extent
    def __init__(self, verdict: _Optional[_Union[Admittance.Verdict, str]] = ..., reason: _Optional[str] = ..., proof_of_secret: _Optional[bytes] = ..., credentials: _Optional[bytes] = ..., extent: _Optional[_Union[Admittance.Extent, str]] = ...) -> None: ...

class Signed(_message.Message):
    __slots__ = ("signer", "content", "signature")
    SIGNER_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    signer: bytes
    content: bytes
    signature: bytes
    def __init__(self, signer: _Optional[bytes] = ..., content: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("peer_id", "expires_at")
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    peer_id: bytes
    expires_at: int
    def __init__(self, peer_id: _Optional[bytes] = ..., expires_at: _Optional[int] = ...) -> None: ...

class TokenCredentials(_message.Message):
    __slots__ = ("token", "revocations")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    REVOCATIONS_FIELD_NUMBER: _ClassVar[int]
    token: Signed
    revocations: _containers.RepeatedCompositeFieldContainer[Signed]
    def __init__(self, token: _Optional[_Union[Signed, _Mapping]] = ..., revocations: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ...) -> None: ...

class SubflowRequest(_message.Message):
    __slots__ = ("count", "ports")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    count: int
    ports: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, count: _Optional[int] = ..., ports: _Optional[_Iterable[int]] = ...) -> None: ...
