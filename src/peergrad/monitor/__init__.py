"""`peergrad monitor`: an observer of a run, with a web page, metrics and checkpoints."""

from peergrad.monitor._command import configure
from peergrad.monitor._socket import DEFAULT_PORT, open_socket

__all__ = ["DEFAULT_PORT", "configure", "open_socket"]
