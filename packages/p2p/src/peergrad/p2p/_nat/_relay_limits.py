"""What a relay's owner allows, and what has been used of it."""

from dataclasses import dataclass

from peergrad.p2p._connections._pool import ROOMY_CONNECTIONS
from peergrad.utils import UsageError, require_int, require_number

# What the wire can carry.
_MAX_SECONDS, _MAX_BYTES = 2**32 - 1, 2**64 - 1


@dataclass(frozen=True, kw_only=True)
class RelayLimits:
    """What a node gives to the peers that it relays for.

    A circuit is the connection of two peers through the relay. At a limit on its size or its
    time, it is reset. Where the default is None, there is no limit.
    """

    reservations: int = 256
    """The peers that can be reached through this node; at most 512."""
    circuits: int = 1024
    """This limits the relayed connections. The default covers all pairs of 45 trainers."""
    circuits_per_peer: int = 256
    circuit_bytes: int | None = None
    """In each direction."""
    circuit_seconds: int | None = None
    bandwidth: float | None = None
    """In bytes a second, for all circuits together."""

    def __post_init__(self) -> None:
        for name in "reservations", "circuits", "circuits_per_peer":
            require_int(name, getattr(self, name), minimum=1)
        if self.reservations > ROOMY_CONNECTIONS:
            raise UsageError(
                f"reservations must be at most {ROOMY_CONNECTIONS}, since each keeps a connection "
                "open and newcomers need the rest; for more, run another relay"
            )
        for name, most in ("circuit_bytes", _MAX_BYTES), ("circuit_seconds", _MAX_SECONDS):
            if (value := getattr(self, name)) is not None:
                require_int(name, value, minimum=1, maximum=most)
        if self.bandwidth is not None:
            require_number("bandwidth", self.bandwidth)


@dataclass(frozen=True, kw_only=True)
class RelayUsage:
    reservations: int
    circuits: int
    bytes_relayed: int
    """Since the node started, in both directions."""


def as_limits(act_as_relay: object) -> RelayLimits | None:
    if isinstance(act_as_relay, RelayLimits):
        return act_as_relay
    if isinstance(act_as_relay, bool):
        return RelayLimits() if act_as_relay else None
    raise UsageError(f"act_as_relay must be True, False or RelayLimits, not {act_as_relay!r:.80}")
