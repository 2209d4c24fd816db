"""`peergrad monitor` observes a run, and gives a web page, metrics and checkpoints.

All of it runs on its node's loop, but for writing files, which a worker thread does.
`_observer` gathers what the run's tracker hears into a `_report`, which `_server` serves. It never
trains. Importing this package loads no torch, so that a mistaken flag is named at once.
"""

from peergrad.monitor._command import configure, import_monitor
from peergrad.monitor._socket import DEFAULT_PORT, open_socket

__all__ = ["DEFAULT_PORT", "configure", "import_monitor", "open_socket"]
