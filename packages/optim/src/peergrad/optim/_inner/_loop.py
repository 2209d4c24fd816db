"""Defines what the two inner loops have in common."""

import traceback
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar, NamedTuple

import torch

from peergrad.averaging import is_out_of_memory
from peergrad.optim._ledger._intervals import Intervals
from peergrad.optim._ledger._lease import LocalLease
from peergrad.optim._ledger._ledger import Ledger
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._rounds import Counts
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._fingerprints import abridge, fingerprints
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim._state._shards import is_sharded, local_part
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import as_real, at_least_float32
from peergrad.optim.strategy import RoundOutcome, RoundPlan, StepSpec

# Decoding a mean and stepping with it takes up to this many temporaries of its size.
_TENSORS_IN_FLIGHT = 4


class Work(NamedTuple):
    """This is what one rank hands over to a round."""

    tensors: LazyTensors
    """These are its part of `RoundInputs.tensors`. Each may be taken once, until the next batch."""
    used: bytes | None
    """It is a mask of the parameters that got a gradient on any rank."""
    weight: float | None
    """If the ranks differ in what each of them holds whole, ours counts by this in their mean."""


class CountedBatch(NamedTuple):
    """This is a batch of all the ranks together, with what the host has read of it."""

    samples: int
    positions: Intervals
    scale: float
    """The gradients are those of the loss times this."""
    measures: list[float]
    """These are the values of `InnerLoop.measure`."""


class InnerLoop(ABC):
    """An inner loop holds one rank's work toward the next round. All ranks make the same calls."""

    takes_local_steps: ClassVar[bool]
    """If so, work outlasts a round of our own, and the inner optimizer's moments are our own."""

    def __init__(
        self, strategy: StrategyRunner, replica: Replica, ranks: Ranks, max_grad_norm: float | None
    ) -> None:
        self.strategy = strategy
        self._replica = replica
        self._ranks = ranks
        self._max_grad_norm = max_grad_norm
        self.counts = Counts()
        """Its samples are our weight in the next round."""
        self.lease = LocalLease()
        """It knows which positions of the data those samples are."""
        self.ledger = Ledger()

    def measure(self, gradients: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
        """Returns numbers that `add_batch` needs from the device. It asks no other rank."""
        return []

    @abstractmethod
    def add_batch(self, gradients: dict[int, torch.Tensor], batch: CountedBatch) -> list[bool]:
        """Takes in the gradients of a batch, if they are finite.

        It returns whether each batch was finite, up to this one, or nothing if only the device
        knows. `counts` then includes the batch until `check_batches`.
        """

    def check_batches(self) -> list[bool]:
        """Gives the answers that `add_batch` has left open, and corrects `counts`."""
        return []

    @abstractmethod
    def take(self, step: StepSpec, plan: RoundPlan) -> Work:
        """Hands over the batches so far."""

    def blank(self, plan: RoundPlan) -> LazyTensors:
        """Returns the tensors of a peer that brings no work. Other ranks need not call it."""
        local_steps = self.strategy.local_steps
        indices = list(plan.parameters) * (1 + (len(local_steps.moments) if local_steps else 0))
        return LazyTensors(len(indices), lambda position: self._zeros(indices[position]))

    @abstractmethod
    def apply(
        self,
        outcome: RoundOutcome,
        masks: Sequence[object],
        settings: bytes | None,
        confirm: Callable[[], None],
    ) -> Overruled:
        """Takes the global step with the run's `settings`, and keeps the work since `take`.

        The contributors' masks and the settings may be malformed. All peers then still act alike.
        It calls `confirm` at the last moment at which `prepare_undo` could take the step back.
        """

    def memory_needs(self, indices: Sequence[int]) -> dict[torch.device, list[int]]:
        """Returns the bytes of what `apply` may allocate on each accelerator, largest first."""
        needs: defaultdict[torch.device, list[int]] = defaultdict(list)
        largest: defaultdict[torch.device, int] = defaultdict(int)
        for index in indices:
            if (place := self._replica.device_of(index)).type != "cpu":
                weight = self._replica.master(index)
                size = at_least_float32(weight.dtype).itemsize
                needs[place] += [local_part(weight).numel() * size] * self._copies_in_step(index)
                largest[place] = max(largest[place], weight.numel() * size)  # It is decoded whole.
        return {
            place: [largest[place]] * _TENSORS_IN_FLIGHT + sorted(sizes, reverse=True)
            for place, sizes in needs.items()
        }

    @abstractmethod
    def _copies_in_step(self, index: int) -> int:
        """Returns how many new tensors like this parameter `apply` may hold at its end."""

    @abstractmethod
    def prepare_undo(self, indices: Sequence[int], *, may_copy: bool) -> Callable[[], bool]:
        """Returns what undoes a failed `apply` for these parameters, and says if it could."""

    @abstractmethod
    def clear(self) -> None:
        """Forgets the work."""

    @contextmanager
    def dropping_work_if_out_of_memory(self) -> Iterator[None]:
        """The block changes only our own work, which it may leave half done on any of the ranks."""
        state = self._replica.optimizer.state
        had_moments = {parameter for parameter, moments in state.items() if moments}
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # They hold its temporaries.
                for parameter in state.keys() - had_moments:
                    del state[parameter]
                self.clear()
            raise

    def anchored(self) -> Sequence[int]:
        """Returns the parameters that may have moved since the last round."""
        return ()

    def agreed_weight(self, index: int) -> torch.Tensor:
        """Returns the anchor of a parameter, in its dtype, or else the parameter itself."""
        return self._replica.parameters[index]

    def anchor_trainable(self) -> None:  # noqa: B027
        """Call it before the user's code can get at the weights of a new step."""

    def restore_spoilt(self, find: Callable[[Mapping[str, torch.Tensor]], list[str]]) -> list[str]:
        """Puts back the anchors of those of our own weights that `find` names, and returns them."""
        return []

    def accept_edits(self, indices: Sequence[int] | None = None) -> None:
        """Makes what the user has put in these parameters, or in any, part of the agreed state."""
        self._replica.absorb_edits(indices)

    def follow_edits(self) -> None:  # noqa: B027
        """Moves our own weights as `accept_edits` has moved the agreed ones, once they are back."""

    def holding_agreed_settings(self) -> AbstractContextManager[None]:
        """The block sees the shared settings and schedule, and its changes are part of the step."""
        return nullcontext()

    def add_groups(self) -> None:  # noqa: B027
        """Call it when the replica has taken in more parameter groups."""

    def state(self) -> State:
        """Returns the state for a checkpoint, in the form of `Replica.state`."""
        ours = {"strategy": self.strategy.state_dict(), "ledger": self.ledger.to_tree()}
        return self._replica.state() | ours

    def shared_state(self) -> State:
        """Returns the part of `state` that is equal on peers with equal histories."""
        return self.state()

    @abstractmethod
    def load(self, state: State, *, is_checkpoint: bool) -> None:
        """Takes over what `state` or `shared_state` gave, with its tensors."""

    def _do_ranks_differ(self, tensors: Mapping[int, torch.Tensor]) -> bool:
        """Compares those that are not sharded. DDP leaves them equal, except under `no_sync`."""
        if self._ranks.count == 1:
            return False
        marks = fingerprints({str(i): each for i, each in tensors.items() if not is_sharded(each)})
        ours = abridge(*(name.encode() + marks[name] for name in sorted(marks)))
        return len(set(self._ranks.collect("a comparison of their work", ours))) > 1

    def _zeros(self, index: int) -> torch.Tensor:
        """They are where a strategy would find a tensor of work that it holds on to."""
        replica, parameter = self._replica, as_real(self._replica.parameters[index])
        place = replica.device_of(index) if self.takes_local_steps else parameter.device
        return torch.zeros(
            parameter.shape,
            dtype=at_least_float32(parameter.dtype),
            device="cpu" if replica.is_sharded else place,
        )
