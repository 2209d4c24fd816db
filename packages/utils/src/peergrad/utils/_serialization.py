"""msgpack that keeps tuples apart from lists, and bounds size and nesting.

A tuple travels as an array whose first item is an empty extension of type 0. Unlike an extension
that wraps the items, this takes one pass at any depth.
"""

from typing import Any

import msgpack

from peergrad.utils._errors import ProtocolError, UsageError

DEFAULT_MAX_BYTES = 16 * 2**20
# Far deeper than real data, and far from Python's recursion limit.
MAX_DEPTH = 32

_TUPLE_MARK = msgpack.ExtType(0, b"")
_SCALARS = (type(None), bool, int, float, str, bytes, bytearray)


def serialize(value: object, *, max_bytes: int = DEFAULT_MAX_BYTES) -> bytes:
    """Encodes None, bools, 64-bit ints, floats, str, bytes, and lists, tuples and dicts of those.

    A subclass is encoded as its base type. Anything else raises `UsageError`.
    """
    try:
        _check(value, MAX_DEPTH)
        data: bytes = msgpack.packb(value, strict_types=True, default=_to_plain)
    except ValueError as error:
        raise UsageError(f"cannot serialise the value: {error}") from None
    if len(data) > max_bytes:
        raise UsageError(f"the value takes {len(data):,} bytes, and the limit is {max_bytes:,}")
    return data


def deserialize(data: bytes, *, max_bytes: int = DEFAULT_MAX_BYTES) -> Any:
    """Decodes what `serialize` wrote. Any other input raises `ProtocolError`."""
    if len(data) > max_bytes:
        raise ProtocolError(f"the value takes {len(data):,} bytes, and the limit is {max_bytes:,}")
    try:
        # A dry run first, so that nothing is allocated for lengths that the data does not back.
        scanner = msgpack.Unpacker(max_buffer_size=len(data) + 1)
        scanner.feed(data)
        scanner.skip()
        value = msgpack.unpackb(data, strict_map_key=False, list_hook=_restore_tuple)
        _check(value, MAX_DEPTH)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed value: {str(error) or type(error).__name__}") from None
    return value


def _check(value: object, levels_left: int) -> None:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError("an integer does not fit in 64 bits")
    if isinstance(value, _SCALARS):
        return
    if isinstance(value, msgpack.ExtType) or not isinstance(value, list | tuple | dict):
        raise ValueError(
            f"{type(value).__name__} is not supported; use None, bool, int, float, str, bytes, "
            "or lists, tuples and dicts of those"
        )
    if levels_left == 0:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        _check(item, levels_left - 1)


def _to_plain(value: Any) -> object:
    if isinstance(value, tuple):
        return [_TUPLE_MARK, *value]
    if isinstance(value, str):
        return str.__str__(value)  # `str(value)` would give an enum member's name.
    base = next(
        base for base in (int, float, bytes, bytearray, list, dict) if isinstance(value, base)
    )
    return base(value)


def _restore_tuple(items: list[object]) -> object:
    marked = items and isinstance(items[0], msgpack.ExtType) and items[0] == _TUPLE_MARK
    return tuple(items[1:]) if marked else items
