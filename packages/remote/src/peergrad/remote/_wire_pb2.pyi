from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pass(_message.Message):
    __slots__ = ("name", "id", "seed", "codec", "training", "autocast", "expects_backward", "differentiable")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    AUTOCAST_FIELD_NUMBER: _ClassVar[int]
    EXPECTS_BACKWARD_FIELD_NUMBER: _ClassVar[int]
    DIFFERENTIABLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: bytes
    seed: int
    codec: str
    training: bool
    autocast: str
    expects_backward: bool
    differentiable: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., id: _Optional[bytes] = ..., seed: _Optional[int] = ..., codec: _Optional[str] = ..., training: bool = ..., autocast: _Optional[str] = ..., expects_backward: bool = ..., differentiable: _Optional[_Iterable[int]] = ...) -> None: ...

class Provenance(_message.Message):
    __slots__ = ("weights", "generator", "draws")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    GENERATOR_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    weights: bytes
    generator: str
    draws: bytes
    def __init__(self, weights: _Optional[bytes] = ..., generator: _Optional[str] = ..., draws: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("call", "backward_id", "provenance")
    CALL_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_ID_FIELD_NUMBER: _ClassVar[int]
    PROVENANCE_FIELD_NUMBER: _ClassVar[int]
    call: Pass
    backward_id: bytes
    provenance: Provenance
    def __init__(self, call: _Optional[_Union[Pass, _Mapping]] = ..., backward_id: _Optional[bytes] = ..., provenance: _Optional[_Union[Provenance, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("outcome", "kind", "text", "provenance", "differentiable", "load", "waited", "has_drawn")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DONE: _ClassVar[Reply.Outcome]
        BUSY: _ClassVar[Reply.Outcome]
        NEEDS_INPUTS: _ClassVar[Reply.Outcome]
        REFUSED: _ClassVar[Reply.Outcome]
        UNFIT: _ClassVar[Reply.Outcome]
        RAISED: _ClassVar[Reply.Outcome]
    DONE: Reply.Outcome
    BUSY: Reply.Outcome
    NEEDS_INPUTS: Reply.Outcome
    REFUSED: Reply.Outcome
    UNFIT: Reply.Outcome
    RAISED: Reply.Outcome
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PROVENANCE_FIELD_NUMBER: _ClassVar[int]
    DIFFERENTIABLE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    HAS_DRAWN_FIELD_NUMBER: _ClassVar[int]
    outcome: Reply.Outcome
    kind: str
    text: str
    provenance: Provenance
    differentiable: _containers.RepeatedScalarFieldContainer[int]
    load: float
    waited: float
    has_drawn: bool
    def __init__(self, outcome: _Optional[_Union[Reply.Outcome, str]] = ..., kind: _Optional[str] = ..., text: _Optional[str] = ..., provenance: _Optional[_Union[Provenance, _Mapping]] = ..., differentiable: _Optional[_Iterable[int]] = ..., load: _Optional[float] = ..., waited: _Optional[float] = ..., has_drawn: bool = ...) -> None: ...
