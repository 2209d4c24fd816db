"""In synchronous data parallelism, each round averages the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from peergrad.averaging import CodecChoice, as_codec
from peergrad.optim._strategies._adaptive import Adaptive, aiming_at, require_target
from peergrad.optim._strategies._checks import normalize
from peergrad.optim.strategy import (
    Algorithm,
    ModelUpdate,
    ModelView,
    RoundOutcome,
    RoundPlan,
    SampleTrigger,
    StepSpec,
    Strategy,
    TensorSpec,
)
from peergrad.utils import require_flag


@dataclass(frozen=True, kw_only=True)
class Synchronous(Strategy):
    """Averages gradients: each global step is one step of the inner optimizer on a global batch.

    Fast peers give more of the batch, and every sample has the same weight.

    Args:
        target_batch_size: How many samples the peers take together for a step. They cannot stop
            in the middle of a batch, so the real number varies around this one. With `Adaptive`,
            the swarm chooses it.
        codec: How gradients travel: a codec, its name, or a choice among codecs.
        error_feedback: Adds what a lossy codec drops to this peer's next gradient.
    """

    name = "synchronous"
    manages_memory = True

    target_batch_size: int | Adaptive
    codec: str | CodecChoice = "none"
    error_feedback: bool = True

    def __post_init__(self) -> None:
        normalize(
            self,
            target_batch_size=require_target(self.target_batch_size),
            codec=as_codec(self.codec),
            error_feedback=require_flag("error_feedback", self.error_feedback),
        )

    def start(self, model: ModelView) -> Algorithm:
        specs = model.specs(as_codec(self.codec), "gradient", error_feedback=self.error_feedback)
        is_lossy = any(spec.is_lossy for spec in specs)
        start = partial(GradientAveraging, specs=specs)
        return aiming_at(self.target_batch_size, start, model, is_lossy=is_lossy)


class GradientAveraging(Algorithm):
    """This algorithm hands the mean of each gradient to the inner optimizer."""

    def __init__(self, trigger: SampleTrigger, specs: Sequence[TensorSpec]) -> None:
        super().__init__(trigger)
        self._specs = specs

    def plan(self, step: StepSpec) -> RoundPlan:
        specs = [self._specs[index] for index in step.trainable]
        return RoundPlan(parameters=step.trainable, tensors=specs)

    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        return ModelUpdate(tensors=zip(outcome.plan.parameters, outcome.means, strict=True))
