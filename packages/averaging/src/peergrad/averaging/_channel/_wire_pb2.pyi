from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Head(_message.Message):
    __slots__ = ("header", "trees", "payloads")
    class Tree(_message.Message):
        __slots__ = ("outline", "signatures")
        class SignaturesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: str
            def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
        OUTLINE_FIELD_NUMBER: _ClassVar[int]
        SIGNATURES_FIELD_NUMBER: _ClassVar[int]
        outline: bytes
        signatures: _containers.ScalarMap[int, str]
        def __init__(self, outline: _Optional[bytes] = ..., signatures: _Optional[_Mapping[int, str]] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TREES_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    trees: _containers.RepeatedCompositeFieldContainer[Head.Tree]
    payloads: bytes
    def __init__(self, header: _Optional[bytes] = ..., trees: _Optional[_Iterable[_Union[Head.Tree, _Mapping]]] = ..., payloads: _Optional[bytes] = ...) -> None: ...
