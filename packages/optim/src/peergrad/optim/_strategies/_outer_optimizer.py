"""SGD with Nesterov momentum, whose gradient is how far the peers' weights have moved back."""

from typing import Any, NamedTuple

import torch

from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._state import tensors_fit

STATE_KEY = "outer_momentum"


class OuterRule(NamedTuple):
    lr: float
    momentum: float


class OuterOptimizer:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._momenta: dict[int, torch.Tensor] = {}
        """They are replaced, and never written to."""

    def update(self, index: int, gradient: torch.Tensor, rule: OuterRule) -> torch.Tensor:
        """What to subtract. Products and sums are apart, since only some hardware fuses them."""
        if rule.momentum:
            last = self._momenta.get(index)
            self._momenta[index] = gradient if last is None else last * rule.momentum + gradient
            gradient = self._momenta[index] * rule.momentum + gradient
        return gradient * rule.lr

    def state(self) -> dict[str, Any]:
        return {STATE_KEY: dict(sorted(self._momenta.items()))} if self._momenta else {}

    def fits(self, state: dict[str, Any]) -> bool:
        momenta, parameters = state.get(STATE_KEY, {}), self._replica.parameters
        return tensors_fit(momenta, parameters, lambda ours, theirs: ours.shape == theirs.shape)

    def load(self, state: dict[str, Any]) -> None:
        self._momenta = dict(state.get(STATE_KEY, {}))
