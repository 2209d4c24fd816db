"""A schema holds the shapes and settings that all the members of a group must have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import xxhash

from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, deserialize, serialize

MAX_SCHEMA_BYTES = 2 * 2**20
# A schema travels to each peer whenever it changes, so any more tensors are summarised.
MAX_LISTED_TENSORS = 4096
MAX_RANGES = 32

_MALFORMED = "the schema of an offer is malformed"

TensorDescription: TypeAlias = tuple[str, tuple[int, ...]]
"""It is a dtype and a shape."""
SchemaLookup: TypeAlias = Callable[[PeerId], bytes]
"""It returns the encoded schema of a peer's latest offer or header, which have only its digest."""


class TensorSummary(NamedTuple):
    """Describes any number of tensors in a bounded size."""

    total: int = 0
    ranges: tuple[str, ...] = ()
    """Each is the digest of a range of tensors, or the description if a range has only one."""

    @classmethod
    def of(cls, tensors: Sequence[TensorDescription]) -> Self:
        texts, length = list(map(_as_text, tensors)), _range_length(len(tensors))
        if length > 1:
            ranges = (texts[start : start + length] for start in range(0, len(texts), length))
            texts = [xxhash.xxh3_64_hexdigest("".join(each).encode()) for each in ranges]
        return cls(len(tensors), tuple(texts))


@dataclass(frozen=True)
class Schema:
    """Peers compare the digest of its encoding, and decode that only to say where they differ."""

    settings: dict[str, Any]
    tensors: list[TensorDescription] | TensorSummary
    buffers: TensorSummary
    """They are always summarised, since most of them never travel."""

    @classmethod
    def of(
        cls,
        settings: dict[str, Any],
        tensors: list[TensorDescription],
        buffers: list[TensorDescription],
    ) -> Self:
        are_few = len(tensors) <= MAX_LISTED_TENSORS
        return cls(
            settings, tensors if are_few else TensorSummary.of(tensors), TensorSummary.of(buffers)
        )

    def encode(self) -> bytes:
        buffers = self.buffers if self.buffers.total else ()
        return serialize([self.settings, self.tensors, *buffers], max_bytes=MAX_SCHEMA_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        match deserialize(data, max_bytes=MAX_SCHEMA_BYTES):
            case [dict(settings), tensors, *buffers] if not buffers or _is_summary(buffers):
                if isinstance(tensors, list) and all(map(_is_description, tensors)):
                    return cls(settings, tensors, TensorSummary(*buffers))
                if isinstance(tensors, tuple) and _is_summary(tensors):
                    return cls(settings, TensorSummary(*tensors), TensorSummary(*buffers))
        raise ProtocolError(_MALFORMED)


def schema_digest(encoded: bytes) -> bytes:
    return xxhash.xxh3_128_digest(encoded)


def describe_difference(first: bytes, second: bytes) -> str:
    """Completes the sentence "the first peer differs from the second: ..."."""
    try:
        one, other = Schema.decode(first), Schema.decode(second)
    except ProtocolError as error:
        return str(error)
    for name in one.settings | other.settings:
        if one.settings.get(name) != other.settings.get(name):
            return f"{name} is {one.settings.get(name)!r}, not {other.settings.get(name)!r}"
    if isinstance(one.tensors, list) and isinstance(other.tensors, list):
        for index, (ours, theirs) in enumerate(zip(one.tensors, other.tensors, strict=False)):
            if ours != theirs:
                return f"tensor {index} is {_as_text(ours)}, not {_as_text(theirs)}"
    return (
        _difference("tensor", _summary_of(one.tensors), _summary_of(other.tensors))
        or _difference("buffer", one.buffers, other.buffers)
        or _MALFORMED
    )


def _difference(noun: str, one: TensorSummary, other: TensorSummary) -> str | None:
    if one.total != other.total:
        return f"the number of {noun}s is {one.total}, not {other.total}"
    length = _range_length(one.total)
    for index, (ours, theirs) in enumerate(zip(one.ranges, other.ranges, strict=False)):
        if ours != theirs:
            if length == 1:
                return f"{noun} {index} is {ours}, not {theirs}"
            first, last = index * length, min((index + 1) * length, one.total) - 1
            return f"one of the {noun}s {first} to {last} has another shape or dtype"
    return None


def _summary_of(tensors: list[TensorDescription] | TensorSummary) -> TensorSummary:
    return TensorSummary.of(tensors) if isinstance(tensors, list) else tensors


def _range_length(total: int) -> int:
    return -(-total // MAX_RANGES)


def _is_summary(parts: Sequence[object]) -> bool:
    return [type(part) for part in parts] == [int, tuple]


def _as_text(description: TensorDescription) -> str:
    dtype, shape = description
    return f"{dtype} {list(shape)}"


def _is_description(item: object) -> bool:
    return isinstance(item, tuple) and [type(part) for part in item] == [str, tuple]
