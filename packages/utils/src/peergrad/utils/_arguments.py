"""Checks arguments, so that every package words a caller's mistake the same way."""

import inspect
import math
from numbers import Integral, Real

from peergrad.utils._errors import UsageError

# Names go into protocol ids, where escaping can triple them, and those are limited to 1 KiB.
MAX_NAME_BYTES = 256


def require_flag(name: str, value: bool) -> bool:
    """Returns `value`, or raises `UsageError` that calls it `name`."""
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r:.80}")
    return value


def require_int(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as an int, or raises `UsageError` that calls it `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    _require_at_most(name, int(value), maximum)
    return int(value)


def require_number(
    name: str, value: object, *, allow_zero: bool = False, maximum: float | None = None
) -> float:
    """Returns `value` as a finite, positive float, or raises `UsageError` that calls it `name`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isfinite(number) and (number > 0 or (allow_zero and number == 0)):
            _require_at_most(name, number, maximum)
            return number
    bound = "zero or more" if allow_zero else "more than zero"
    raise UsageError(f"{name} must be a finite number, {bound}, not {value!r}")


def require_name(name: str, value: object) -> str:
    """Returns `value` if it is short, printable text, or raises `UsageError`."""
    if isinstance(value, str) and value.isprintable() and 0 < len(value.encode()) <= MAX_NAME_BYTES:
        return value
    raise UsageError(
        f"{name} must be a printable string of 1 to {MAX_NAME_BYTES} bytes, not {value!r:.80}"
    )


def require_plain_function(name: str, value: object, *, allow_none: bool = False) -> None:
    """Raises `UsageError` unless `value` can be called, and need not be awaited."""
    if value is None and allow_none:
        return
    if not callable(value):
        raise UsageError(f"{name} must be a function, not {value!r:.80}")
    if any(map(inspect.iscoroutinefunction, [value, type(value).__call__])):
        raise UsageError(f"{name} must be a plain function, not an async one")


def _require_at_most(name: str, value: float, maximum: float | None) -> None:
    if maximum is not None and value > maximum:
        raise UsageError(f"{name} must be at most {maximum:,}, not {value:,}")
