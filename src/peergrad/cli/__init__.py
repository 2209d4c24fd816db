"""The `peergrad` command."""

from peergrad.cli._main import main

__all__ = ["main"]
