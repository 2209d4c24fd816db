"""Holds what this peer carries from one round of its own to the next."""

from typing import Any

from peergrad.averaging import ErrorFeedback
from peergrad.optim._strategy._algorithm import RoundPlan, StepSpec


class CarryOver:
    """This holds the algorithm's local state, and the errors that lossy codecs have left.

    Both change only when a round that counts our values commits. A round that we have missed may
    have counted them, so the whole object is then replaced.
    """

    def __init__(self) -> None:
        self.local_state: Any = None
        self._feedbacks: dict[tuple[int, ...], ErrorFeedback] = {}
        """There is one for each of the sets of parameters that take turns."""

    def feedback_for(self, step: StepSpec, plan: RoundPlan) -> ErrorFeedback | None:
        skip = [index for index, spec in enumerate(plan.tensors) if not spec.error_feedback]
        if len(skip) == len(plan.tensors):
            return None
        if (parameters := tuple(plan.parameters)) not in self._feedbacks:
            # A set that overlaps with this one, or has been frozen, will have no further turn.
            others = set(step.trainable) - set(parameters)
            self._feedbacks = {k: each for k, each in self._feedbacks.items() if others >= set(k)}
            self._feedbacks[parameters] = ErrorFeedback(decay=plan.error_decay, skip=skip)
        return self._feedbacks[parameters]
