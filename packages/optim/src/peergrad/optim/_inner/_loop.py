"""Defines what the two inner loops have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch

from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._shards import gather
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import at_least_float32
from peergrad.optim._strategy._algorithm import Algorithm, RoundOutcome, RoundPlan, StepSpec
from peergrad.optim._strategy._trigger import Counts


class InnerLoop(ABC):
    """An inner loop holds one rank's work toward the next round. All ranks make the same calls."""

    takes_local_steps: ClassVar[bool]
    """If so, work outlasts a round of our own, and the inner optimizer's moments are our own."""

    def __init__(
        self, algorithm: Algorithm, replica: Replica, ranks: Ranks, max_grad_norm: float | None
    ) -> None:
        self._algorithm = algorithm
        self._replica = replica
        self._ranks = ranks
        self._max_grad_norm = max_grad_norm
        self.counts = Counts()
        """Its samples are our weight in the next round."""

    @abstractmethod
    def add_batch(
        self, gradients: Mapping[int, torch.Tensor], samples: int, scale: float
    ) -> list[bool]:
        """Takes in the gradients of a loss times `scale`, if they are finite.

        It returns whether each batch was finite, up to this one, or nothing if only the device
        knows. `counts` then includes the batch until `check_batches`.
        """

    def check_batches(self) -> list[bool]:
        """Gives the answers that `add_batch` has left open, and corrects `counts`."""
        return []

    @abstractmethod
    def take(self, step: StepSpec, plan: RoundPlan) -> tuple[list[torch.Tensor], bytes | None]:
        """Hands the work over as `RoundInputs.tensors`, with a mask of the parameters it used."""

    def blank(self, plan: RoundPlan) -> list[torch.Tensor]:
        """Returns the tensors of a peer that brings no work. Other ranks need not call it."""
        return [self._zeros(index) for index in plan.parameters]

    @abstractmethod
    def apply(
        self, step: StepSpec, outcome: RoundOutcome, masks: Sequence[object], settings: bytes | None
    ) -> Overruled:
        """Takes the global step with the run's `settings`, and keeps the work since `take`.

        The contributors' masks and the settings may be malformed. All peers then still act alike.
        """

    @abstractmethod
    def clear(self) -> None:
        """Forgets the work."""

    def agreed_weights(self, step: StepSpec) -> Iterator[torch.Tensor]:
        """Yields the whole of each trained parameter, as the last round left it."""
        return (gather(self._replica.parameters[index]) for index in step.trainable)

    def anchors(self) -> Mapping[int, torch.Tensor]:
        """Returns the agreed values of the parameters that may have moved since the last round."""
        return {}

    def state(self) -> State:
        """Returns the state for a checkpoint, in the form of `Replica.state`."""
        return self._replica.state() | {"strategy": self._algorithm.state_dict()}

    def shared_state(self) -> State:
        """Returns the part of `state` that is equal on peers with equal histories."""
        return self.state()

    @abstractmethod
    def load(self, state: State, *, is_checkpoint: bool) -> None:
        """Takes over what `state` or `shared_state` gave, with its tensors."""

    def _zeros(self, index: int) -> torch.Tensor:
        parameter = self._replica.parameters[index]
        return torch.zeros(parameter.shape, dtype=at_least_float32(parameter.dtype), device="cpu")
