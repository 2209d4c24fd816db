"""In `peergrad demo`, peer processes train a byte-level transformer together.

The command's process runs one event loop, which supervises the peers and talks to other demos. It
loads torch only for `--monitor`. Each peer process runs `_peer` and `_training`, which use the
libraries as any user's script would. The benchmarks train on `model` and `text` too.
"""

from peergrad.demo._command import configure

__all__ = ["configure"]
