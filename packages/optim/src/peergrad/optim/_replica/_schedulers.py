"""Steps, saves and loads a peer's schedulers together, whether it has none, one or several."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from peergrad.utils import UsageError

# torch's schedulers keep these lists, with an entry for each group that there was at their start.
_PER_GROUP = {"base_lrs": "initial_lr", "_last_lr": "lr"}


class Schedulers:
    """They are kept in the order of their optimizers, so peers may list them in any."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        by_optimizer = [[s for s in schedulers if s.optimizer is each] for each in optimizers]
        self._members = [each for own in by_optimizer for each in own]
        names = (" then ".join(type(each).__name__ for each in own) for own in by_optimizer)
        self.name = " and ".join(each or "none" for each in names) if schedulers else None

    def __iter__(self) -> Iterator[LRScheduler]:
        return iter(self._members)

    def step(self) -> None:
        for each in (each for each in self._members if not isinstance(each, ReduceLROnPlateau)):
            # `OneCycleLR` raises past its end, where overlap or a replay may take a peer.
            if not (isinstance(each, OneCycleLR) and each.last_epoch >= each.total_steps):
                # It warns if it is the first to step, as it is on a peer that has had no batch yet.
                vars(each.optimizer)["_opt_called"] = True
                each.step()

    def step_on_metric(self, value: float) -> None:
        for each in self._members:
            if isinstance(each, ReduceLROnPlateau):
                each.step(value)

    def state_dict(self) -> dict[str, Any] | None:
        states = [each.state_dict() for each in self._members]
        return {"schedulers": states} if len(states) > 1 else next(iter(states), None)

    def load_state_dict(self, state: Any) -> None:
        states = state["schedulers"] if len(self._members) > 1 else [state]
        for each, saved in zip(self._members, states, strict=False):
            each.load_state_dict(saved)

    def cover_groups(self) -> None:
        """Has each cover all its optimizer's groups, which in plain torch is left to the user."""
        for each in self._members:
            _cover(each, each.optimizer.param_groups)


def _cover(scheduler: LRScheduler, groups: Sequence[dict[str, Any]]) -> None:
    attributes = vars(scheduler)
    if (functions := attributes.get("lr_lambdas")) is not None:
        if len(functions) < len(groups) and len(set(map(id, functions))) > 1:
            raise UsageError(
                "the scheduler has a function for each parameter group, and none for the "
                "new one; give all the groups one function, or build them at the start"
            )
        attributes["lr_lambdas"] = (functions + functions[:1] * len(groups))[: len(groups)]
    for name, key in _PER_GROUP.items():
        if isinstance(rates := attributes.get(name), list):
            new = [each.setdefault(key, _copy(each["lr"])) for each in groups[len(rates) :]]
            attributes[name] = rates[: len(groups)] + list(map(_copy, new))
    if isinstance(floors := attributes.get("min_lrs"), list):
        attributes["min_lrs"] = (floors + floors[-1:] * len(groups))[: len(groups)]
    for each in attributes.get("_schedulers", ()):
        _cover(each, groups)


def _copy(rate: float | torch.Tensor) -> float | torch.Tensor:
    return rate.clone() if isinstance(rate, torch.Tensor) else rate
