"""These are the runs that the benchmark compares."""

from dataclasses import dataclass, replace

from benchmarks.training.traffic.tasks import TASKS
from peergrad.optim import DiLoCo, LocalSGD, PowerSGD, Strategy, Synchronous


@dataclass(frozen=True)
class Run:
    """Holds a strategy to measure, with the optimizers and the peers that it gets."""

    strategy: Strategy
    adamw_lr: float = 8e-3
    muon_lr: float | None = None
    """With a rate, Muon takes the matrices of the transformer's blocks from AdamW."""
    overlap: bool = False
    peers: int = 4
    has_churn: bool = False
    task: str = "demo"

    @property
    def steps_per_round(self) -> int:
        match self.strategy:
            case DiLoCo(inner_steps=steps, fragments=fragments):
                return steps // fragments
            case LocalSGD(inner_steps=steps):
                return steps
        return 1


_BATCH = TASKS["demo"].batch
_SYNCHRONOUS = Run(Synchronous(target_batch_size=_BATCH))
_RECIPE = Run(DiLoCo(codec="int2"), muon_lr=0.02)
_PRETRAINED = Run(
    Synchronous(target_batch_size=TASKS["pretrained"].batch), adamw_lr=1e-3, task="pretrained"
)

BASELINES = {"demo": "Synchronous, AdamW", "pretrained": "Pretrained: Synchronous, AdamW"}
RECIPE, CHURN = "DiLoCo 100, Muon, int2", "DiLoCo 100, Muon, int2, churn"
TARGETED = BASELINES["demo"], RECIPE, CHURN
"""The targets are about these runs, so each has several seeds."""
_PLOTTED = {
    BASELINES["demo"]: _SYNCHRONOUS,
    "Synchronous, Muon": replace(_SYNCHRONOUS, muon_lr=_RECIPE.muon_lr),
    RECIPE: _RECIPE,
    "DiLoCo 150, Muon, int4": replace(_RECIPE, strategy=DiLoCo(inner_steps=150, codec="int4")),
    "DiLoCo 100, Muon, topk": replace(_RECIPE, strategy=DiLoCo(codec="topk")),
    "DiLoCo 100, Muon, int2, streaming": replace(
        _RECIPE, strategy=DiLoCo(codec="int2", fragments=4), overlap=True
    ),
}
PLOTTED = tuple(_PLOTTED)
RUNS = _PLOTTED | {
    CHURN: replace(_RECIPE, has_churn=True),
    "DiLoCo 100, Muon, int2, 8 peers": replace(_RECIPE, peers=8),
    "DiLoCo 100, Muon, int2, outer momentum 0.7": replace(
        _RECIPE, strategy=DiLoCo(codec="int2", outer_momentum=0.7)
    ),
    "Synchronous, AdamW at 1.2e-2": replace(_SYNCHRONOUS, adamw_lr=1.2e-2),
    BASELINES["pretrained"]: _PRETRAINED,
    # Muon's rate is the same multiple of AdamW's as in the recipe.
    "Pretrained: DiLoCo 100, Muon, int2": replace(
        _PRETRAINED, strategy=_RECIPE.strategy, muon_lr=2.5 * _PRETRAINED.adamw_lr
    ),
}
_AT_A_LOW_RATE = {
    "Synchronous": _SYNCHRONOUS.strategy,
    "Synchronous, int4": Synchronous(target_batch_size=_BATCH, codec="int4"),
    "PowerSGD, rank 4": PowerSGD(target_batch_size=_BATCH, rank=4),
    "LocalSGD 30": LocalSGD(inner_steps=30),
    "DiLoCo 30, int4": DiLoCo(inner_steps=30, codec="int4"),
    "DiLoCo 30, int4, outer 0.7 / 0.9": DiLoCo(
        inner_steps=30, codec="int4", outer_lr=0.7, outer_momentum=0.9
    ),
    "DiLoCo 15, topk": DiLoCo(inner_steps=15, codec="topk"),
    "DiLoCo 15, topk, outer 1 / 0": DiLoCo(inner_steps=15, codec="topk", outer_lr=1.0),
}
RUNS |= {f"{n}, AdamW at 3e-3": Run(each, adamw_lr=3e-3) for n, each in _AT_A_LOW_RATE.items()}
