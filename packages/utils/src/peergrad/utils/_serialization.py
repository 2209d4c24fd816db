"""Encodes values as msgpack that keeps tuples apart from lists, and bounds size and nesting.

A tuple travels as an array whose first item is an empty extension of type 0. Unlike an extension
that wraps the items, this takes one pass at any depth.
"""

import itertools
from typing import Any

import msgpack

from peergrad.utils._errors import ProtocolError, UsageError

DEFAULT_MAX_BYTES = 16 * 2**20
# Far deeper than real data, and far from Python's recursion limit.
MAX_DEPTH = 32
# An empty one takes a byte to send, and sixty times that to hold.
DEFAULT_MAX_CONTAINERS = 250_000

_TUPLE_MARK = msgpack.ExtType(0, b"")
_SCALARS = (type(None), bool, int, float, str, bytes, bytearray)


def serialize(
    value: object,
    *,
    max_bytes: int = DEFAULT_MAX_BYTES,
    max_containers: int = DEFAULT_MAX_CONTAINERS,
) -> bytes:
    """Encodes None, bools, 64-bit ints, floats, str, bytes, and lists, tuples and dicts of those.

    A subclass is encoded as its base type. Anything else raises `UsageError`.
    """
    try:
        _check(value, max_containers)
        data: bytes = msgpack.packb(value, strict_types=True, default=_to_plain)
    except OverflowError:
        raise UsageError("cannot serialise the value: an integer exceeds 64 bits") from None
    except ValueError as error:
        raise UsageError(f"cannot serialise the value: {error}") from None
    if len(data) > max_bytes:
        raise UsageError(f"the value takes {len(data):,} bytes, and the limit is {max_bytes:,}")
    return data


def deserialize(
    data: bytes, *, max_bytes: int = DEFAULT_MAX_BYTES, max_containers: int = DEFAULT_MAX_CONTAINERS
) -> Any:
    """Decodes what `serialize` wrote. Any other input raises `ProtocolError`."""
    if len(data) > max_bytes:
        raise ProtocolError(f"the value takes {len(data):,} bytes, and the limit is {max_bytes:,}")
    counter = itertools.count(1)

    def finish_container(items: list[Any] | dict[Any, Any]) -> object:
        _count_containers(next(counter), max_containers)
        marked = isinstance(items, list) and items and type(items[0]) is msgpack.ExtType
        return tuple(items[1:]) if marked and items[0] == _TUPLE_MARK else items

    try:
        # A dry run first, so that nothing is allocated for lengths that the data does not back.
        scanner = msgpack.Unpacker(max_buffer_size=len(data) + 1)
        scanner.feed(data)
        scanner.skip()
        value = msgpack.unpackb(
            data, strict_map_key=False, list_hook=finish_container, object_hook=finish_container
        )
        _check(value, max_containers)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed value: {str(error) or type(error).__name__}") from None
    return value


def _check(value: object, max_containers: int) -> None:
    """Walks the value a level at a time, so that long runs of scalars cost little."""
    level, containers = [value], 0
    for _ in range(MAX_DEPTH + 1):
        kinds = {kind for kind in set(map(type, level)) if not issubclass(kind, _SCALARS)}
        if not kinds:
            return
        for kind in kinds:
            if kind is msgpack.ExtType or not issubclass(kind, list | tuple | dict):
                raise ValueError(
                    f"{kind.__name__} is not supported; use None, bool, int, float, str, bytes, "
                    "or lists, tuples and dicts of those"
                )
        nested: list[Any] = [item for item in level if type(item) in kinds]
        containers = _count_containers(containers + len(nested), max_containers)
        level = []
        for item in nested:
            level += (*item, *item.values()) if isinstance(item, dict) else item
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def _count_containers(count: int, limit: int) -> int:
    if count > limit:
        raise ValueError(f"it holds more than {limit:,} lists, tuples and dicts")
    return count


def _to_plain(value: Any) -> object:
    if isinstance(value, tuple):
        return [_TUPLE_MARK, *value]
    if isinstance(value, str):
        return str.__str__(value)  # `str(value)` would give an enum member's name.
    base = next(
        base for base in (int, float, bytes, bytearray, list, dict) if isinstance(value, base)
    )
    return base(value)
