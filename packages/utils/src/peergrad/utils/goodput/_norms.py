"""Works out what one update's gradients say about their noise."""

import math
import sys
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from numbers import Real
from typing import Any

_MAX_COUNT = 2**53


@dataclass(frozen=True, kw_only=True)
class Norms:
    """Holds the norms of a batch whose pieces have the sizes b and the mean gradients g."""

    batch_size: int
    pieces: int
    weighted_square_norms: float
    """This is the sum of b ‖g‖²."""
    mean_square_norm: float
    """This is the square norm of the whole batch's mean gradient."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _plain(value))

    @property
    def is_sound(self) -> bool:
        return all(map(is_amount, astuple(self))) and (
            1 <= self.pieces <= self.batch_size < _MAX_COUNT
        )


def estimate_noise(
    peers: Sequence[Norms], mean_square_norm: float | None
) -> tuple[int, float, float] | None:
    """Returns the batch size and unbiased estimates of S and μ, if these norms give any."""
    mean_square_norm = _plain(mean_square_norm)
    if not all(each.is_sound for each in peers) or not is_amount(mean_square_norm or 0):
        return None
    size = sum(each.batch_size for each in peers)
    pieces = sum(each.pieces for each in peers)
    of_pieces = _sum([each.weighted_square_norms for each in peers])
    of_peers = _sum([each.batch_size * each.mean_square_norm for each in peers])
    if pieces > len(peers):
        variance = (of_pieces - of_peers) / (pieces - len(peers))
    elif pieces > 1 and mean_square_norm is not None:
        variance = (of_peers - size * mean_square_norm) / (pieces - 1)
    else:
        return None
    if mean_square_norm is None:
        return size, variance, (of_peers - len(peers) * variance) / size
    return size, variance, mean_square_norm - variance / size


def _plain(number: Any) -> Any:
    """Returns Python's own number for a scalar of numpy or torch."""
    return number.item() if hasattr(number, "item") else number


def is_amount(value: Any) -> bool:
    return isinstance(value, Real) and not value < 0 and value <= sys.float_info.max


def _sum(amounts: Sequence[float]) -> float:
    """The order of the terms does not change the result."""
    try:
        return math.fsum(amounts)
    except OverflowError:
        return math.inf
