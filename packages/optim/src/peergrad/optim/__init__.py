"""A PyTorch optimizer that trains one model across peers that come and go."""

from peergrad.optim._optimizer import Optimizer
from peergrad.optim._strategy import Synchronous

__all__ = ["Optimizer", "Synchronous"]
