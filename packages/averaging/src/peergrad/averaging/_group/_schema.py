"""A schema holds the shapes and settings that all the members of a group must have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import xxhash

from peergrad.utils import ProtocolError, deserialize, serialize

# It has room for about 100,000 tensors.
MAX_SCHEMA_BYTES = 2 * 2**20
# A schema travels in every round and most buffers never do, so any more are hashed, in ranges.
MAX_BUFFER_RANGES = 32

TensorDescription: TypeAlias = tuple[str, tuple[int, ...]]
"""It is a dtype and a shape."""


class BufferSchema(NamedTuple):
    """Describes any number of buffers in a bounded size."""

    total: int = 0
    ranges: tuple[str, ...] = ()
    """Each is the digest of a range of buffers, or the description if a range has only one."""

    @classmethod
    def of(cls, buffers: Sequence[TensorDescription]) -> Self:
        texts, length = list(map(_as_text, buffers)), _range_length(len(buffers))
        if length > 1:
            ranges = (texts[start : start + length] for start in range(0, len(texts), length))
            texts = [xxhash.xxh3_64_hexdigest("".join(each).encode()) for each in ranges]
        return cls(len(buffers), tuple(texts))


@dataclass(frozen=True)
class Schema:
    """Peers compare its encoding, and decode that only to say where they differ."""

    settings: dict[str, Any]
    tensors: list[TensorDescription]
    buffers: BufferSchema

    def encode(self) -> bytes:
        buffers = self.buffers if self.buffers.total else ()
        return serialize([self.settings, self.tensors, *buffers], max_bytes=MAX_SCHEMA_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        match deserialize(data, max_bytes=MAX_SCHEMA_BYTES):
            case [dict(settings), list(tensors), *buffers] if all(map(_is_description, tensors)):
                if [type(part) for part in buffers] in ([], [int, tuple]):
                    return cls(settings, tensors, BufferSchema(*buffers))
        raise ProtocolError("the schema of an offer is malformed")


def describe_difference(first: bytes, second: bytes) -> str:
    """Completes the sentence "the first peer differs from the second: ..."."""
    try:
        one, other = Schema.decode(first), Schema.decode(second)
    except ProtocolError as error:
        return str(error)
    for name in one.settings | other.settings:
        if one.settings.get(name) != other.settings.get(name):
            return f"{name} is {one.settings.get(name)!r}, not {other.settings.get(name)!r}"
    for index, (ours, theirs) in enumerate(zip(one.tensors, other.tensors, strict=False)):
        if ours != theirs:
            return f"tensor {index} is {_as_text(ours)}, not {_as_text(theirs)}"
    if len(one.tensors) != len(other.tensors):
        return f"the number of tensors is {len(one.tensors)}, not {len(other.tensors)}"
    return _describe_buffer_difference(one.buffers, other.buffers)


def _describe_buffer_difference(one: BufferSchema, other: BufferSchema) -> str:
    if one.total != other.total:
        return f"the number of buffers is {one.total}, not {other.total}"
    length = _range_length(one.total)
    for index, (ours, theirs) in enumerate(zip(one.ranges, other.ranges, strict=False)):
        if ours != theirs:
            if length == 1:
                return f"buffer {index} is {ours}, not {theirs}"
            first, last = index * length, min((index + 1) * length, one.total) - 1
            return f"one of the buffers {first} to {last} has another shape or dtype"
    return "the schema of an offer is malformed"


def _range_length(total: int) -> int:
    return -(-total // MAX_BUFFER_RANGES)


def _as_text(description: TensorDescription) -> str:
    dtype, shape = description
    return f"{dtype} {list(shape)}"


def _is_description(item: object) -> bool:
    return isinstance(item, tuple) and [type(part) for part in item] == [str, tuple]
