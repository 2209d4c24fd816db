"""Offers a PyTorch optimizer that trains one model across peers that come and go."""

from peergrad.optim._api._helper import Helper
from peergrad.optim._api._model_part import ModelPart
from peergrad.optim._api._observer import AsyncProgressTracker, ProgressTracker
from peergrad.optim._api._optimizer import Optimizer
from peergrad.optim._api._presence import RunPresence
from peergrad.optim._arguments import require_values
from peergrad.optim._checkpoint._damage import DamagedCheckpointError
from peergrad.optim._checkpoint._folder import (
    checkpoint_lineage,
    checkpoint_path,
    list_checkpoints,
    load_checkpoint,
    require_path,
    save_checkpoint,
)
from peergrad.optim._checkpoint._state_file import (
    digest_of_state,
    load_state_file,
    read_state_label,
    save_state_file,
)
from peergrad.optim._data._adaptive_loader import AdaptiveDataLoader
from peergrad.optim._data._feed import BatchFeed, FedBatch
from peergrad.optim._data._swarm_loader import SwarmDataLoader
from peergrad.optim._ledger._ledger import Ledger, Metric, Proposal
from peergrad.optim._progress._directory import RunListing
from peergrad.optim._progress._end import RunFinishedError
from peergrad.optim._progress._summary import PeerStatus, RunStatus
from peergrad.optim._recovery._spool import Spool, SpooledTree
from peergrad.optim._state._history import History
from peergrad.optim._state._tree import decode_tree, encode_tree, tensors_in
from peergrad.optim._step._autosave import pause_after_save
from peergrad.optim._strategies._adaptive import Adaptive
from peergrad.optim._strategies._diloco import DiLoCo, LocalSGD
from peergrad.optim._strategies._power_sgd import PowerSGD
from peergrad.optim._strategies._synchronous import Synchronous
from peergrad.optim._telemetry._bulletin import Bulletin, RoundReport, StageReport
from peergrad.optim.strategy import Strategy

__all__ = [
    "Adaptive",
    "AdaptiveDataLoader",
    "AsyncProgressTracker",
    "BatchFeed",
    "Bulletin",
    "DamagedCheckpointError",
    "DiLoCo",
    "FedBatch",
    "Helper",
    "History",
    "Ledger",
    "LocalSGD",
    "Metric",
    "ModelPart",
    "Optimizer",
    "PeerStatus",
    "PowerSGD",
    "ProgressTracker",
    "Proposal",
    "RoundReport",
    "RunFinishedError",
    "RunListing",
    "RunPresence",
    "RunStatus",
    "Spool",
    "SpooledTree",
    "StageReport",
    "Strategy",
    "SwarmDataLoader",
    "Synchronous",
    "checkpoint_lineage",
    "checkpoint_path",
    "decode_tree",
    "digest_of_state",
    "encode_tree",
    "list_checkpoints",
    "load_checkpoint",
    "load_state_file",
    "pause_after_save",
    "read_state_label",
    "require_path",
    "require_values",
    "save_checkpoint",
    "save_state_file",
    "tensors_in",
]
