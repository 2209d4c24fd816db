"""`peergrad doctor`: checks this machine's way into a swarm, and says what to change."""

from peergrad.doctor._command import configure

__all__ = ["configure"]
