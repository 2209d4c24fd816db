"""A PyTorch optimizer that trains one model across peers that come and go."""

from peergrad.optim._helper import Helper
from peergrad.optim._observer import AsyncProgressTracker, ProgressTracker
from peergrad.optim._optimizer import Optimizer
from peergrad.optim._status import PeerStatus, RunStatus
from peergrad.optim._strategy import Synchronous

__all__ = [
    "AsyncProgressTracker",
    "Helper",
    "Optimizer",
    "PeerStatus",
    "ProgressTracker",
    "RunStatus",
    "Synchronous",
]
