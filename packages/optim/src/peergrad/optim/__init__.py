"""Offers a PyTorch optimizer that trains one model across peers that come and go."""

from peergrad.optim._api._helper import Helper
from peergrad.optim._api._observer import AsyncProgressTracker, ProgressTracker
from peergrad.optim._api._optimizer import Optimizer
from peergrad.optim._checkpoint._damage import DamagedCheckpointError
from peergrad.optim._checkpoint._folder import (
    checkpoint_lineage,
    checkpoint_path,
    list_checkpoints,
    load_checkpoint,
    save_checkpoint,
)
from peergrad.optim._checkpoint._state_file import digest_of_state, load_state_file, save_state_file
from peergrad.optim._data._adaptive_loader import AdaptiveDataLoader
from peergrad.optim._data._swarm_loader import SwarmDataLoader
from peergrad.optim._ledger._ledger import Metric
from peergrad.optim._progress._directory import RunListing
from peergrad.optim._progress._end import RunFinishedError
from peergrad.optim._progress._summary import PeerStatus, RunStatus
from peergrad.optim._strategies._adaptive import Adaptive
from peergrad.optim._strategies._diloco import DiLoCo, LocalSGD
from peergrad.optim._strategies._power_sgd import PowerSGD
from peergrad.optim._strategies._synchronous import Synchronous
from peergrad.optim._telemetry._bulletin import Bulletin, RoundReport
from peergrad.optim.strategy import Strategy

__all__ = [
    "Adaptive",
    "AdaptiveDataLoader",
    "AsyncProgressTracker",
    "Bulletin",
    "DamagedCheckpointError",
    "DiLoCo",
    "Helper",
    "LocalSGD",
    "Metric",
    "Optimizer",
    "PeerStatus",
    "PowerSGD",
    "ProgressTracker",
    "RoundReport",
    "RunFinishedError",
    "RunListing",
    "RunStatus",
    "Strategy",
    "SwarmDataLoader",
    "Synchronous",
    "checkpoint_lineage",
    "checkpoint_path",
    "digest_of_state",
    "list_checkpoints",
    "load_checkpoint",
    "load_state_file",
    "save_checkpoint",
    "save_state_file",
]
