"""This is the `peergrad` command, with the small commands for keys, secrets and tokens.

It runs on the main thread, and imports only the command that is named, so that `--help` is quick.
No other package imports it.
"""

from peergrad.cli._main import main

__all__ = ["main"]
