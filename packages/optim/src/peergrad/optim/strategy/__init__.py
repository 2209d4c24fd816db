"""A strategy says when a round is due, what is averaged in it, and what step follows from that.

Subclass `Strategy` for the settings, and `Algorithm` for the work. Joining, replay, faults,
checkpoints, overlap, devices and several ranks then need no code of yours. The built-in strategies
use nothing else. `peergrad.optim.testing.check_strategy` tells you if yours breaks a rule.
"""

from peergrad.optim.strategy._algorithm import Algorithm, Strategy, StrategyError
from peergrad.optim.strategy._model import ModelView, ParameterInfo, TensorSpec
from peergrad.optim.strategy._round import (
    BatchGradients,
    Communication,
    ModelUpdate,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    StepSpec,
    Timing,
)
from peergrad.optim.strategy._trigger import BatchTrigger, Estimates, LocalSteps, SampleTrigger

__all__ = [
    "Algorithm",
    "BatchGradients",
    "BatchTrigger",
    "Communication",
    "Estimates",
    "LocalSteps",
    "ModelUpdate",
    "ModelView",
    "ParameterInfo",
    "RoundInputs",
    "RoundOutcome",
    "RoundPlan",
    "SampleTrigger",
    "StepSpec",
    "Strategy",
    "StrategyError",
    "TensorSpec",
    "Timing",
]
