"""`peergrad doctor` checks this machine's way into a swarm, and says what to change.

`_checks` runs nodes on the command's event loop and returns its findings, which `_report` puts into
words. It uses only p2p and the DHT, so it never loads torch.
"""

from peergrad.doctor._command import configure

__all__ = ["configure"]
