"""`peergrad demo`: peer processes train a byte-level transformer together."""

from peergrad.demo._command import configure

__all__ = ["configure"]
