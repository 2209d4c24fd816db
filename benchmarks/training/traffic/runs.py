"""These are the task and the strategies that the benchmark compares."""

from dataclasses import dataclass

from peergrad.optim import DiLoCo, LocalSGD, PowerSGD, Strategy, Synchronous

PEERS = 4
STEPS = 1500
BATCH_SIZE = 16
LEARNING_RATE = 3e-3
WARM_UP_STEPS = 50
HELD_OUT_ROWS = 2048
STEPS_PER_POINT = 150
EMBEDDING_STD = 1.0  # As torch initialises them.
_BATCH = PEERS * BATCH_SIZE


@dataclass(frozen=True)
class Run:
    """Holds a strategy to measure, and how to run and plot it."""

    strategy: Strategy
    overlap: bool = False
    is_plotted: bool = True

    @property
    def steps_per_round(self) -> int:
        match self.strategy:
            case DiLoCo(inner_steps=steps, fragments=fragments):
                return steps // fragments
            case LocalSGD(inner_steps=steps):
                return steps
        return 1


BASELINE, TARGET = "Synchronous", "DiLoCo 30, int4"
RUNS = {
    BASELINE: Run(Synchronous(target_batch_size=_BATCH)),
    TARGET: Run(DiLoCo(inner_steps=30, codec="int4")),
    "Synchronous, int4": Run(Synchronous(target_batch_size=_BATCH, codec="int4")),
    "PowerSGD, rank 4": Run(PowerSGD(target_batch_size=_BATCH, rank=4)),
    "LocalSGD 30": Run(LocalSGD(inner_steps=30)),
    "DiLoCo 30, int4, outer 1 / 0.6": Run(
        DiLoCo(inner_steps=30, codec="int4", outer_momentum=0.6), is_plotted=False
    ),
    "DiLoCo 30, int4, outer 0.7 / 0.9": Run(
        DiLoCo(inner_steps=30, codec="int4", outer_lr=0.7, outer_momentum=0.9), is_plotted=False
    ),
    "Streaming DiLoCo 30, 3 fragments, int4": Run(
        DiLoCo(inner_steps=30, fragments=3, codec="int4"), overlap=True
    ),
    "DiLoCo 15, topk": Run(DiLoCo(inner_steps=15, codec="topk")),
    "DiLoCo 15, topk, outer 1 / 0": Run(
        DiLoCo(inner_steps=15, codec="topk", outer_lr=1.0), is_plotted=False
    ),
}
