"""Holds all that a `Context` has learned, and its saved form."""

from dataclasses import asdict, dataclass
from typing import Any

from peergrad.utils._errors import UsageError
from peergrad.utils.goodput._norms import is_amount

_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class State:
    """Holds the running means and counts of one `Context`."""

    variance: float = 0.0
    square_norm: float = 0.0
    weight: float = 0.0
    """The two running means above would be this if every observation were 1."""
    observations: int = 0
    progress: float = 0.0
    target: int
    rates: tuple[float, ...] = ()
    overheads: tuple[float, ...] = ()


def encode_state(state: State) -> dict[str, Any]:
    return {"format": _FORMAT, **asdict(state)}


def parse_state(state_dict: object) -> State:
    match state_dict:
        case {"format": int(version)} if version != _FORMAT:
            raise UsageError(f"the goodput state has format {version}; upgrade peergrad-utils")
        case {
            "format": int(),
            "variance": float(variance),
            "square_norm": float(square_norm),
            "weight": float(weight),
            "observations": int(observations),
            "progress": float(progress),
            "target": int(target),
            "rates": [*rates],
            "overheads": [*overheads],
        } if (
            all(map(is_amount, [abs(variance), abs(square_norm), weight, observations, progress]))
            and all(map(is_amount, [*rates, *overheads]))
            and all(rates)
            and len(rates) == len(overheads)
        ):
            return State(
                variance=variance,
                square_norm=square_norm,
                weight=weight,
                observations=observations,
                progress=progress,
                target=target,
                rates=tuple(rates),
                overheads=tuple(overheads),
            )
    raise UsageError("the goodput state is damaged: parts of it are missing or out of range")
