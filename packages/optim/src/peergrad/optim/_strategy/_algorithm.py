"""What a strategy does: it says what to average and when, and what to do with the mean."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from peergrad.optim._local._round_metadata import RoundMetadata
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._shards import gather
from peergrad.optim._state._state import State
from peergrad.optim._strategy._payload import Cargo, Slot
from peergrad.optim._strategy._trigger import Counts, Timing, Trigger


@dataclass(frozen=True)
class Agenda:
    """What a round is about."""

    trainable: tuple[int, ...]
    """The indices of parameters."""
    after_step: int

    @classmethod
    def of(cls, trainable: bytes, after_step: int) -> Self:
        return cls(tuple(index for index, is_so in enumerate(trainable) if is_so), after_step)


@dataclass(frozen=True, eq=False, kw_only=True)
class Outcome:
    """Ballots and settings may be malformed. All peers must then still do the same."""

    agenda: Agenda
    means: Sequence[torch.Tensor]
    """One for each slot. Nothing may write to them."""
    samples: int
    ballots: Sequence[RoundMetadata]
    """The contributors', in the order of their ids."""
    settings: bytes | None


class Work(ABC):
    """A strategy at work on one rank. It holds this peer's progress toward the next round."""

    takes_local_steps: ClassVar[bool] = False
    """If so, progress outlasts a round of our own, which is applied as soon as it has committed."""

    def __init__(self, replica: Replica, trigger: Trigger) -> None:
        self._replica = replica
        self.trigger = trigger
        self.counts = Counts()
        """Its samples are our weight in the next round."""

    @abstractmethod
    def add_batch(
        self, gradients: Mapping[int, torch.Tensor], samples: int, scale: float
    ) -> bool | None:
        """Takes in the gradients of a loss times `scale`, if they are finite, and says if they are.

        It returns None if only the device knows. `counts` then counts them until `check_batches`.
        """

    def check_batches(self) -> list[bool]:
        """Gives the answers that `add_batch` has left open, and corrects `counts`."""
        return []

    @abstractmethod
    def slots(self, agenda: Agenda) -> list[Slot]:
        """Any thread may ask."""

    @abstractmethod
    def take(self, agenda: Agenda) -> Cargo:
        """Hands the progress over."""

    def blank(self, agenda: Agenda) -> Cargo:
        """What to bring to a round with no progress. Other ranks need not call it."""
        slots = self.slots(agenda)
        return Cargo(tensors=[slot.zeros() for slot in slots], slots=slots)

    def report(self, timing: Timing | None) -> Any:
        """Plain data for the other members of the next round."""
        return None

    @abstractmethod
    def apply(self, outcome: Outcome) -> Overruled:
        """Takes the global step, and keeps the progress since `take`."""

    @abstractmethod
    def clear(self) -> None:
        """Forgets the progress."""

    @abstractmethod
    def forget_errors(self) -> None:
        """Those of error feedback. A round that we have missed may have counted them."""

    def agreed_weights(self, agenda: Agenda) -> Iterator[torch.Tensor]:
        return (gather(self._replica.parameters[index]) for index in agenda.trainable)

    def anchors(self) -> Mapping[int, torch.Tensor]:
        """The agreed values of the parameters that may have moved since the last round."""
        return {}

    def state(self) -> State:
        """For a checkpoint, in the form of `Replica.state`."""
        return self._replica.state()

    def shared_state(self) -> State:
        """The part of it that is equal on peers with equal histories."""
        return self.state()

    def fits(self, state: State) -> bool:
        """Whether `load` can take its `"strategy"`, which may be another strategy's."""
        return True

    def load(self, state: State, *, is_checkpoint: bool) -> None:
        """Takes over what `state` or `shared_state` gave, with its tensors."""
        self._replica.load(state)


class Strategy(ABC):
    """Immutable settings, which all the peers of a run must share. Its `repr` is compared.

    This base is for annotations and `isinstance`, and not for strategies of your own.
    """

    @abstractmethod
    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work: ...
