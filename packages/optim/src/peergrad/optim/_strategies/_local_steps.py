"""Each peer steps its own weights, and a round averages how far they are from the anchors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging import CodecChoice
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._shards import is_sharded
from peergrad.optim._state._state import State
from peergrad.optim._strategies._anchors import Anchors
from peergrad.optim._strategies._coder import Coder, Feedbacks
from peergrad.optim._strategies._gradients import total_norm
from peergrad.optim._strategies._outer_optimizer import OuterOptimizer, OuterRule
from peergrad.optim._strategies._schedule import Schedule
from peergrad.optim._strategies._statistics import Statistics
from peergrad.optim._strategy._algorithm import Agenda, Outcome, Work
from peergrad.optim._strategy._payload import Cargo, Slot
from peergrad.optim._strategy._trigger import BatchTrigger, Counts
from peergrad.utils import UsageError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What `LocalSGD` and `DiLoCo` come down to."""

    steps_a_round: int
    codec: CodecChoice
    error_feedback: bool
    dense_rule: OuterRule
    sparse_rule: OuterRule
    sparse_error_decay: float = 1.0
    statistics: Sequence[str] = ()
    fragments: int = 1
    mixing: float | None = None


class LocalSteps(Work):
    """The slots are the fragment's parameters, and then their statistics."""

    takes_local_steps = True

    def __init__(
        self, recipe: Recipe, replica: Replica, ranks: Ranks, max_grad_norm: float | None
    ) -> None:
        super().__init__(replica, BatchTrigger(recipe.steps_a_round))
        self._recipe = recipe
        self._ranks = ranks
        self._max_grad_norm = max_grad_norm or math.inf
        self._anchors = Anchors(replica)
        self._outer = OuterOptimizer(replica)
        self._schedule = Schedule(replica, recipe.steps_a_round)
        self._coder = Coder(replica, recipe.codec, "parameter")
        self._statistics = Statistics(replica, recipe.statistics, recipe.codec)
        decay = recipe.sparse_error_decay if self._coder.is_sparse else 1.0
        self._feedbacks = Feedbacks(is_on=recipe.error_feedback, decay=decay)
        self._sent: dict[int, torch.Tensor] = {}
        """Our own weights when we went to the round that is under way."""
        if 0 < (count := sum(replica.trainable)) < recipe.fragments:
            raise UsageError(
                f"fragments is {recipe.fragments}, but the model trains only {count} tensors"
            )

    def add_batch(self, gradients: Mapping[int, torch.Tensor], samples: int, scale: float) -> bool:
        trainable = Agenda.of(self._replica.trainable, 0).trainable
        norm = total_norm(list(gradients.values())) / scale
        if any(self._ranks.add_up([not math.isfinite(norm)])):
            return False
        self._anchors.cover(trainable)
        self._replica.step(gradients, min(self._max_grad_norm / (norm + 1e-6), 1) / scale)
        self._schedule.advance()
        self.counts = self.counts.plus_batch(samples)
        if self.counts.batches == 1:
            self._statistics.find(trainable)  # A wrong name should not wait for the round.
        return True

    def slots(self, agenda: Agenda) -> list[Slot]:
        fragment = self._fragment(agenda)
        return self._coder.slots(fragment) + self._statistics.slots(fragment)

    def take(self, agenda: Agenda) -> Cargo:
        fragment = self._fragment(agenda)
        self._anchors.cover(agenda.trainable)
        self._schedule.top_up()
        self.counts = Counts()
        self._sent = {index: self._replica.read(index) for index in fragment}
        moves = [self._anchors.start_of(index) - self._sent[index] for index in fragment]
        if any(self._ranks.add_up([not all(each.isfinite().all() for each in moves)])):
            # The round leaves these values out and says so. We go on from the last sound weights.
            self._anchors.rewind()
            self._sent = {}
        for index, move in zip(fragment, moves, strict=True):
            # Under DDP's `no_sync`, each rank has moved in its own way.
            if not is_sharded(self._replica.parameters[index]):
                self._ranks.average(move)
        statistics = self._statistics.read(fragment)
        feedback = self._feedbacks.of(fragment, turn=self._turn(agenda), extra=len(statistics))
        return Cargo(tensors=moves + statistics, slots=self.slots(agenda), feedback=feedback)

    def apply(self, outcome: Outcome) -> Overruled:
        recipe, fragment = self._recipe, self._fragment(outcome.agenda)
        self._anchors.keep_only(outcome.agenda.trainable)
        self._anchors.cover(outcome.agenda.trainable)
        slots = self._coder.slots(fragment)
        for index, slot, mean in zip(fragment, slots, outcome.means, strict=False):
            rule = recipe.sparse_rule if slot.codec.is_sparse else recipe.dense_rule
            self._anchors.subtract(index, self._outer.update(index, mean, rule))
            self._replica.write(index, self._merged(index))
        self._statistics.write(fragment, outcome.means[len(fragment) :])
        return self._schedule.agree_on(outcome.settings)

    def clear(self) -> None:
        self._anchors.rewind()
        self._schedule.rewind()
        self.counts, self._sent = Counts(), {}

    def forget_errors(self) -> None:
        self._feedbacks.forget()

    def agreed_weights(self, agenda: Agenda) -> Iterator[torch.Tensor]:
        return (self._anchors[index] for index in agenda.trainable)

    def anchors(self) -> Mapping[int, torch.Tensor]:
        return self._anchors.by_index

    def state(self) -> State:
        state = self._schedule.put_in(self._anchors.put_in(super().state()))
        return state | {"strategy": self._outer.state()}

    def shared_state(self) -> State:
        state = self.state()
        return state | {"optimizer": state["optimizer"] | {"state": {}}}

    def fits(self, state: State) -> bool:
        return self._outer.fits(state["strategy"])

    def load(self, state: State, *, is_checkpoint: bool) -> None:
        self._replica.load(state, keep_moments=not is_checkpoint)
        self._anchors.load(state)
        self._outer.load(state["strategy"])
        self._schedule.reset()

    def _merged(self, index: int) -> torch.Tensor:
        """Our own weights from now on, given the new anchor."""
        if (sent := self._sent.pop(index, None)) is None:
            return self._anchors[index]
        ours, anchor = self._replica.read(index), self._anchors.start_of(index)
        if self._recipe.mixing is None:
            return ours.sub_(sent).add_(anchor)
        return torch.lerp(anchor, ours, self._recipe.mixing)

    def _turn(self, agenda: Agenda) -> int:
        return agenda.after_step % max(min(self._recipe.fragments, len(agenda.trainable)), 1)

    def _fragment(self, agenda: Agenda) -> list[int]:
        """The largest tensor left goes to the smallest fragment, so that rounds cost alike."""
        sizes = {index: self._replica.parameters[index].numel() for index in agenda.trainable}
        fragments: list[list[int]] = [[] for _ in range(self._recipe.fragments)]
        totals = [0] * len(fragments)
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            smallest = totals.index(min(totals))
            fragments[smallest].append(index)
            totals[smallest] += max(sizes[index], 1)
        return sorted(fragments[self._turn(agenda)])
