"""Holds what this peer carries from one round of its own to the next."""

from dataclasses import dataclass, field
from typing import Any

import torch

from peergrad.optim.strategy import RoundPlan, StepSpec


@dataclass
class CarriedErrors:
    """These are what lossy codecs have dropped from the tensors of a collective, by position."""

    tensors: dict[int, torch.Tensor] = field(default_factory=dict)
    samples: int = 0
    """They had this weight. Each error counts by it, as the values did in their mean."""
    forms: list[object] = field(default_factory=list)
    """They fit only a collective with these shapes, which belong to these parameters."""


class CarryOver:
    """This holds the algorithm's local state, and the errors that lossy codecs have left.

    A round that we have missed may or may not have counted our values, so the whole object is then
    replaced. That lets new errors take the place of the old before their round has committed.
    """

    def __init__(self) -> None:
        self.local_state: Any = None
        self._errors: dict[tuple[int, ...], CarriedErrors] = {}
        """There is one for each of the sets of parameters that take turns."""

    def errors_for(self, step: StepSpec, plan: RoundPlan) -> CarriedErrors:
        parameters, others = tuple(plan.parameters), set(step.trainable) - set(plan.parameters)
        # A set that overlaps with this one, or has been frozen, will have no further turn.
        self._errors = {
            key: each
            for key, each in self._errors.items()
            if key == parameters or others >= set(key)
        }
        forms: list[object] = [(spec.shape, spec.like) for spec in plan.tensors]
        if parameters not in self._errors or self._errors[parameters].forms != forms:
            self._errors[parameters] = CarriedErrors(forms=forms)
        return self._errors[parameters]
