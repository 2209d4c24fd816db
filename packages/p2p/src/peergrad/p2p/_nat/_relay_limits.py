"""Defines what a relay's owner allows, and what has been used of it."""

from dataclasses import dataclass

from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.utils import UsageError, require_int, require_number

# The wire can carry no more.
_MAX_SECONDS, _MAX_BYTES = 2**32 - 1, 2**64 - 1


@dataclass(frozen=True, kw_only=True)
class RelayLimits:
    """Says what a node gives to the peers that it relays for.

    A circuit is the connection of two peers through the relay. At a limit on its size or its
    time, it is reset. Where the default is None, there is no limit.
    """

    reservations: int = 256
    """So many peers can be reached through this node. It is at most 512."""
    circuits: int = 1024
    """This limits the relayed connections. The default covers all pairs of 45 trainers."""
    circuits_per_peer: int = 256
    circuit_bytes: int | None = None
    """It holds for each direction."""
    circuit_seconds: int | None = None
    bandwidth: float | None = None
    """It is in bytes a second, for all circuits together."""

    def __post_init__(self) -> None:
        for name in "reservations", "circuits", "circuits_per_peer":
            require_int(name, getattr(self, name), minimum=1)
        if self.reservations > (most := ConnectionLimits().high_water_connections):
            raise UsageError(
                f"reservations must be at most {most}, since each keeps a connection "
                "open and newcomers need the rest; for more, run another relay"
            )
        for name, most in ("circuit_bytes", _MAX_BYTES), ("circuit_seconds", _MAX_SECONDS):
            if (value := getattr(self, name)) is not None:
                require_int(name, value, minimum=1, maximum=most)
        if self.bandwidth is not None:
            require_number("bandwidth", self.bandwidth)


@dataclass(frozen=True, kw_only=True)
class RelayUsage:
    """Says what a node carries for others."""

    reservations: int
    circuits: int
    bytes_relayed: int
    """It counts both directions, since the node started."""


def as_limits(act_as_relay: object) -> RelayLimits | None:
    if isinstance(act_as_relay, RelayLimits):
        return act_as_relay
    if isinstance(act_as_relay, bool):
        return RelayLimits() if act_as_relay else None
    raise UsageError(f"act_as_relay must be True, False or RelayLimits, not {act_as_relay!r:.80}")
