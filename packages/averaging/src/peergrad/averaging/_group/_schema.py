"""What the members of a group must have in common, and how to say where two of them differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import xxhash

from peergrad.utils import ProtocolError, deserialize, serialize

# Room for about 100,000 tensors.
MAX_TERMS_BYTES = 2 * 2**20
# A schema travels in every round and most buffers never do, so more than this are hashed, in runs.
MAX_BUFFER_RUNS = 32

Description: TypeAlias = tuple[str, tuple[int, ...]]
"""A dtype and a shape."""


class BufferSchema(NamedTuple):
    total: int = 0
    runs: tuple[str, ...] = ()
    """For each run of buffers its digest, or if the runs are of one buffer, its description."""

    @classmethod
    def of(cls, buffers: Sequence[Description]) -> Self:
        texts, length = list(map(_as_text, buffers)), _run_length(len(buffers))
        if length > 1:
            runs = (texts[start : start + length] for start in range(0, len(texts), length))
            texts = [xxhash.xxh3_64_hexdigest("".join(run).encode()) for run in runs]
        return cls(len(buffers), tuple(texts))


@dataclass(frozen=True)
class Schema:
    settings: dict[str, Any]
    tensors: list[Description]
    buffers: BufferSchema

    def encode(self) -> bytes:
        buffers = self.buffers if self.buffers.total else ()
        return serialize([self.settings, self.tensors, *buffers], max_bytes=MAX_TERMS_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        match deserialize(data, max_bytes=MAX_TERMS_BYTES):
            case [dict(settings), list(tensors), *buffers] if all(map(_is_description, tensors)):
                if [type(part) for part in buffers] in ([], [int, tuple]):
                    return cls(settings, tensors, BufferSchema(*buffers))
        raise ProtocolError("the terms of an offer are malformed")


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
    length = _run_length(one.total)
    for index, (ours, theirs) in enumerate(zip(one.runs, other.runs, strict=False)):
        if ours != theirs:
            if length == 1:
                return f"buffer {index} is {ours}, not {theirs}"
            first, last = index * length, min((index + 1) * length, one.total) - 1
            return f"one of the buffers {first} to {last} has another shape or dtype"
    return "the terms of an offer are malformed"


def _run_length(total: int) -> int:
    return -(-total // MAX_BUFFER_RUNS)


def _as_text(description: Description) -> str:
    dtype, shape = description
    return f"{dtype} {list(shape)}"


def _is_description(item: object) -> bool:
    return isinstance(item, tuple) and [type(part) for part in item] == [str, tuple]
