"""Matchmaking takes its limits and timeouts as one object."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MatchmakingLimits:
    """These say how long a search waits for peers that may never act, and what a leader sends."""

    takeover_seconds: float = 3.0
    """A leader that sees fewer peers than we do may never lead. So each candidate waits this much
    longer than the one before it, on top of its patience, and then leads."""
    ban_seconds: float = 10.0
    """A peer that was blamed for an abort is kept out of the next attempts for this long."""
    full_members: int = 8
    """An invitation repeats the offers of so many members, and only refers to the others'."""
