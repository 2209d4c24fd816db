"""Defines the phases of a peer in a run, and the one table of the moves between them."""

from collections.abc import Mapping
from enum import IntEnum


class Phase(IntEnum):
    """Every peer tells all the others which of these it is in. The numbers travel."""

    ARRIVING = 0
    """It has just started, and may begin the run with its own weights."""
    WATCHING = 1
    """It holds no state of the run, or no sound one, and will not begin the run."""
    LOADING = 2
    """It is downloading a snapshot."""
    REPLAYING = 3
    """It is fetching rounds that it missed, or applying what it has downloaded."""
    ACCUMULATING = 4
    """It is at the run's latest step as far as it knows, and takes batches toward the next."""
    READY = 5
    """It has called the next step, and waits for a group."""
    AVERAGING = 6
    """It is in a group, whose collective may commit at any moment."""
    REPORTING = 7
    """It runs a loop of its own, and shares only its progress."""

    @property
    def is_settled(self) -> bool:
        """Only a settled peer serves its history, and only such a history competes."""
        return self in (Phase.ACCUMULATING, Phase.READY, Phase.AVERAGING)

    @property
    def has_called_step(self) -> bool:
        return self in (Phase.READY, Phase.AVERAGING)


SUCCESSORS: Mapping[Phase, frozenset[Phase]] = {
    Phase.ARRIVING: frozenset({Phase.LOADING, Phase.ACCUMULATING}),
    Phase.WATCHING: frozenset({Phase.LOADING, Phase.ACCUMULATING, Phase.REPORTING}),
    Phase.LOADING: frozenset(
        {Phase.ARRIVING, Phase.WATCHING, Phase.REPLAYING, Phase.ACCUMULATING, Phase.READY}
    ),
    Phase.REPLAYING: frozenset({Phase.WATCHING, Phase.LOADING, Phase.ACCUMULATING, Phase.READY}),
    Phase.ACCUMULATING: frozenset({Phase.WATCHING, Phase.LOADING, Phase.REPLAYING, Phase.READY}),
    Phase.READY: frozenset({Phase.LOADING, Phase.REPLAYING, Phase.ACCUMULATING, Phase.AVERAGING}),
    # A peer never leaves a group for another history, since that may be the group's own result.
    Phase.AVERAGING: frozenset({Phase.ACCUMULATING, Phase.READY}),
    Phase.REPORTING: frozenset(),
}
"""A peer may stay in its phase, or move to one of these."""
