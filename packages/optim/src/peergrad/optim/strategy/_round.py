"""These values pass between an algorithm and its peer, in the order of a round."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from peergrad.optim.strategy._model import TensorSpec

Communication: TypeAlias = Generator[Iterable[torch.Tensor], list[torch.Tensor], Any]
"""`Algorithm.communicate` is a generator of this type."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchGradients:
    """These are the model's own gradients, of one batch's mean loss times `scale`.

    They may be sharded or not finite, so measure them with `ModelView.norm`, and never write to
    them.
    """

    gradients: Mapping[int, torch.Tensor]
    samples: int
    scale: float
    is_first: bool
    """No earlier batch counts toward the next round."""


class Timing(NamedTuple):
    """These are one peer's measurements, from which a strategy may choose its trigger."""

    rate: float
    """It takes this many samples a second, while it computes."""
    overhead: float | None
    """This many seconds passed from its last call for a round until it had the result."""
    overlaps: bool


@dataclass(frozen=True)
class StepSpec:
    """This says which global step a round is for. It is the same on every peer."""

    trainable: tuple[int, ...]
    """These parameters are trained in it."""
    after_step: int
    """The run has had this many rounds before it."""
    may_be_last: bool = False
    """With local steps, the run may end here, so any parameter left out would lose its work."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundPlan:
    """A plan says which parameters a round is about, and what travels in its collectives."""

    parameters: Sequence[int]
    """They are some or all of the trainable ones."""
    tensors: Sequence[TensorSpec]
    """They travel in the last collective, which is usually the only one."""
    earlier: Sequence[Sequence[TensorSpec]] = ()
    """These collectives come first. Their members may include peers that the last one lacks, and
    they have no error feedback."""
    error_decay: float = 1.0
    """The errors that error feedback carries are multiplied by this in each round."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundInputs:
    """This is what one peer brings to a round."""

    step: StepSpec
    plan: RoundPlan
    tensors: Sequence[torch.Tensor]
    """Each planned parameter has its mean gradient here, or with local steps its pseudo-gradient.
    Then comes each of `LocalSteps.moments` in turn, for those same parameters."""
    samples: int
    """They are our weight in the means, and may be 0."""
    local_state: Any
    """`communicate` returned it in the last round that counted us. It is None at the start, after
    loading a state, and after this peer has missed a round."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundOutcome:
    """This is what a round has agreed on. Every peer gets the same bits."""

    step: StepSpec
    plan: RoundPlan
    means: Sequence[torch.Tensor]
    """Each of the plan's `tensors` has its mean here, weighted by the contributors' samples."""
    earlier: Sequence[Sequence[torch.Tensor]]
    """These are the means of the earlier collectives, as `communicate` left them."""
    samples: int
    reports: Sequence[Any]
    """Each contributor's `report` is here, in one order on all peers. Any may be malformed."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelUpdate:
    """This says how the model changes in a global step."""

    tensors: Iterable[tuple[int, torch.Tensor]]
    """Each planned parameter has a pair here, of its index and a tensor of its shape. The inner
    optimizer takes those as gradients. With local steps, they are subtracted from the agreed
    weights instead."""
    moments: Sequence[torch.Tensor] = ()
    """With local steps, they replace the moments in `RoundInputs.tensors`."""
    lr_factor: float = 1.0
    """Without local steps, it scales the learning rate of this one step."""
    scheduler_steps: int = 1
    """Without local steps, the scheduler advances by this many steps. With another number than 1,
    override `Algorithm.scheduler_steps` to match."""
