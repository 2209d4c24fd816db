"""Defines the limits of the local state."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LocalLimits:
    """These are the limits that the local state keeps to."""

    steps_per_comparison: int = 100
    """Peers compare their weights this often. Realigning then adds little to the traffic."""
    max_idle_batches: int = 100
    """So many in a row may add nothing. A loss scale that halves each time has settled by then."""
    max_state_bytes_per_weight_byte: int = 64
    """A snapshot may be this large, since optimizers keep a few wide values for each weight."""
    state_allowance_bytes: int = 2**28
    """It may be this much larger still, for state that does not grow with the weights."""
