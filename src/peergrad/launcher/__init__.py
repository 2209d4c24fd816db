"""`peergrad run` runs a user's script as a peer, and starts it again when it crashes.

`_settings` turns the flags into the variables that `DHT.from_env()` reads, with a key and a list of
peers from `_state`. `_supervisor` runs the script, passes signals on and restarts it, and `_guard`
ends whatever the script leaves behind. `_trial` gives `--peers` its swarm, and `_torchrun` gives a
peer its ranks. It all runs on the main thread, and loads torch only for a trial's monitor.
"""

from peergrad.launcher._command import configure

__all__ = ["configure"]
