"""This module holds the run's settings, and what `--strategy` and `--codec` stand for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from peergrad.optim import Strategy

RUN_ID = "demo"
BATCH_SIZE = 8
# The first of each is the default.
STRATEGIES = ("synchronous", "powersgd", "local-sgd", "diloco", "streaming-diloco")
CODECS = ("none", "fp16", "bf16", "int8", "int4", "int2", "topk")
STAGES = (2, 3, 4)
# Few, since the whole run is a few hundred steps.
INNER_STEPS = 10
FRAGMENTS = 2


@dataclass(frozen=True)
class StrategyPlan:
    """Holds a strategy, and how the demo's loop must run it."""

    strategy: "Strategy"
    steps_per_round: int = 1
    overlap: bool = False


def make_plan(name: str, codec: str, target_batch_size: int) -> StrategyPlan:
    # Here, so that the command can read the names above without waiting for torch.
    from peergrad.optim import DiLoCo, LocalSGD, PowerSGD, Synchronous

    streaming = DiLoCo(inner_steps=INNER_STEPS, fragments=FRAGMENTS, codec=codec)
    return {
        "synchronous": StrategyPlan(Synchronous(target_batch_size=target_batch_size, codec=codec)),
        "powersgd": StrategyPlan(PowerSGD(target_batch_size=target_batch_size)),
        "local-sgd": StrategyPlan(LocalSGD(inner_steps=INNER_STEPS, codec=codec), INNER_STEPS),
        "diloco": StrategyPlan(DiLoCo(inner_steps=INNER_STEPS, codec=codec), INNER_STEPS),
        "streaming-diloco": StrategyPlan(streaming, INNER_STEPS // FRAGMENTS, overlap=True),
    }[name]
