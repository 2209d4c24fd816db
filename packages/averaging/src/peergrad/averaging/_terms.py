"""What the members of a group must have in common, and how to say where two of them differ."""

from dataclasses import dataclass
from typing import Any, Self

from peergrad.utils import ProtocolError, deserialize, serialize

# Room for about 100,000 tensors.
MAX_TERMS_BYTES = 2 * 2**20


@dataclass(frozen=True)
class Terms:
    settings: dict[str, Any]
    tensors: list[tuple[str, tuple[int, ...]]]
    """The dtype and the shape of each."""

    def encode(self) -> bytes:
        return serialize([self.settings, self.tensors], max_bytes=MAX_TERMS_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        match deserialize(data, max_bytes=MAX_TERMS_BYTES):
            case [dict(settings), list(tensors)] if all(map(_is_description, tensors)):
                return cls(settings, tensors)
        raise ProtocolError("the terms of an offer are malformed")


def describe_difference(first: bytes, second: bytes) -> str:
    """Completes the sentence "the first peer differs from the second: ..."."""
    try:
        one, other = Terms.decode(first), Terms.decode(second)
    except ProtocolError as error:
        return str(error)
    for name in one.settings | other.settings:
        if one.settings.get(name) != other.settings.get(name):
            return f"{name} is {one.settings.get(name)!r}, not {other.settings.get(name)!r}"
    for index, (ours, theirs) in enumerate(zip(one.tensors, other.tensors, strict=False)):
        if ours != theirs:
            return f"tensor {index} is {ours[0]} {list(ours[1])}, not {theirs[0]} {list(theirs[1])}"
    return f"the number of tensors is {len(one.tensors)}, not {len(other.tensors)}"


def _is_description(item: object) -> bool:
    return isinstance(item, tuple) and [type(part) for part in item] == [str, tuple]
