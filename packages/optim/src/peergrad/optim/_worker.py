"""One rank's part in training: its batches, and the steps that it applies. It knows no network."""

import logging
import math
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from peergrad.averaging import PackedState, RoundResult
from peergrad.optim._ballot import Ballot, elect
from peergrad.optim._checkpoint import from_checkpoint, to_checkpoint
from peergrad.optim._description import Description
from peergrad.optim._fit import require_fit
from peergrad.optim._history import History
from peergrad.optim._ranks import Ranks
from peergrad.optim._replica import Replica
from peergrad.optim._rules import Rules
from peergrad.optim._shards import gather
from peergrad.optim._state import State, digest_of
from peergrad.optim._tree import copy_to_cpu, digest_of_tree, layout_of
from peergrad.optim._updates import Contribution, Round, Snapshot, Update
from peergrad.utils import ProtocolError

logger = logging.getLogger("peergrad.optim")

# Peers compare their weights this often. Realigning then adds little to the rounds' traffic.
STEPS_A_COMPARISON = 100
# Optimizers keep a few values for each weight, perhaps in a wider dtype.
MAX_STATE_BYTES_A_WEIGHT_BYTE = 64
STATE_ALLOWANCE_BYTES = 2**28


@dataclass(frozen=True)
class Batch:
    """What is behind the gradients that the parameters hold."""

    samples: int
    scale: float = 1.0
    has_overflowed: bool = False


class Worker:
    def __init__(self, replica: Replica, rules: Rules, ranks: Ranks) -> None:
        self.replica = replica
        self.rules = rules
        self._ranks = ranks
        self._work = rules.strategy._start(replica, ranks, rules.max_grad_norm)
        # Held while the state and its history disagree, so that a snapshot is of exactly one step.
        self._lock = threading.Lock()
        self._is_torn = self._was_outvoted = False
        state = self._state()
        self.description = Description.of(state, str(rules))
        self.history = History(digest=digest_of(state)).branch(
            str(rules).encode() + replica.trainable
        )
        self.last_round: RoundResult | None = None

    @property
    def samples(self) -> int:
        return self._work.samples

    @property
    def target_samples(self) -> int:
        return self._work.target_samples

    def add_batch(self, batch: Batch) -> int:
        """Returns the samples that it counted, over all ranks."""
        has_gradients = any(each.grad is not None for each in self.replica.parameters)
        samples, gradients, overflows = self._ranks.add_up(
            [batch.samples, has_gradients, batch.has_overflowed]
        )
        if overflows or not gradients:
            return 0
        self._work.add_batch(samples, batch.scale)
        return samples

    def drop_batches(self) -> None:
        self._work.clear()

    def contribute(self) -> Contribution:
        """Hands the batches so far over to a round. Later ones count toward the next."""
        self.replica.require_same_parameters()
        samples, trainable = self._work.samples, self.replica.trainable
        buffers, changed = self.replica.buffers.take()
        tensors, note = self._work.take(_indices(trainable))
        return Contribution(
            samples=samples,
            trainable=trainable,
            tensors=tensors,
            note=note,
            buffers=buffers,
            changed_buffers=changed,
        )

    def abstain(self) -> Contribution:
        """For a round that we take part in without our batches."""
        trainable = self.replica.trainable
        layouts = self._work.layouts(_indices(trainable))
        return Contribution(
            samples=0,
            trainable=trainable,
            tensors=[torch.zeros(s, dtype=getattr(torch, d), device="cpu") for d, s in layouts],
            note=None,
            buffers=copy_to_cpu(list(self.replica.buffers.agreed.values())),
            changed_buffers=[],
        )

    def ballot(self, note: Any, trainable: bytes) -> Ballot:
        digest = None
        if self.history.step % STEPS_A_COMPARISON == 0:
            parameters = (self.replica.parameters[index] for index in _indices(trainable))
            digest = digest_of_tree([digest_of_tree(gather(each)) for each in parameters])
        return Ballot(note, self.replica.settings.propose(), digest)

    def apply(self, update: Update) -> None:
        if isinstance(update, Snapshot):
            self.replica.require_loadable(update.state)
        with self._changing():
            self._load(update) if isinstance(update, Snapshot) else self._step(update)
            self.history = update.history

    def checkpoint(self) -> dict[str, Any]:
        if self._is_torn:
            logger.warning("a step was cut short, so this state is part of the way through it")
        return to_checkpoint(self.history, self._state())

    def read_checkpoint(self, checkpoint: object) -> Snapshot:
        """Raises unless `apply` can take it."""
        history, state, is_edited = from_checkpoint(checkpoint)
        theirs = Description.of(state, self.description.strategy)
        self.description.require_like(theirs, "the checkpoint")
        if is_edited:
            require_fit(state, self.replica.outline())
        self.replica.require_loadable(state)
        return Snapshot(history, copy_to_cpu(state))

    # On any thread.

    @property
    def round_bytes(self) -> int:
        layouts = self._work.layouts(_indices(self.replica.trainable))
        return sum(math.prod(shape) * getattr(torch, dtype).itemsize for dtype, shape in layouts)

    def snapshot(self) -> Snapshot:
        """A sharded replica must be asked on the training thread, since it gathers."""
        with self._lock:
            state = self.replica.lasting_state() | {"strategy": copy_to_cpu(self._work.state())}
            return Snapshot(self.history, state, self.replica.trainable)

    def check_snapshot(self, snapshot: Snapshot) -> None:
        theirs = Description.of(snapshot.state, self.description.strategy)
        if theirs.digest() != self.description.digest():
            raise ProtocolError("its snapshot is not of the model that it announced")
        # Only their names show that parameters of equal shapes are in another order.
        self.description.require_like(theirs, "the run")
        if len(snapshot.trainable or b"") != len(self.replica.parameters):
            raise ProtocolError("a snapshot does not say which parameters are trained")
        weight_bytes = sum(weight.nbytes for weight in snapshot.state["weights"].values())
        limit = MAX_STATE_BYTES_A_WEIGHT_BYTE * weight_bytes + STATE_ALLOWANCE_BYTES
        if sum(tensor.nbytes for tensor in PackedState.of(snapshot.state).tensors) > limit:
            raise ProtocolError(f"a snapshot is larger than {limit:,} bytes")

    def check_round(self, update: Round) -> None:
        buffers = dict(enumerate(self.replica.buffers.layouts))
        if (
            len(update.trainable) != len(self.replica.parameters)
            or list(map(layout_of, update.means)) != self._work.layouts(_indices(update.trainable))
            or any(layout_of(each) != buffers.get(index) for index, each in update.buffers.items())
        ):
            raise ProtocolError("a replayed round does not fit the model")

    def _state(self) -> State:
        return self.replica.state() | {"strategy": self._work.state()}

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:
                # Whatever we hold now must not pass for the others' state.
                self.history = self.history.branch(secrets.token_bytes(16))
                self._is_torn = True
                raise
            self._is_torn = False

    def _load(self, snapshot: Snapshot) -> None:
        self.replica.load(snapshot.state)
        self._work.load(snapshot.state["strategy"])
        if snapshot.trainable is not None:
            self.replica.train_only(snapshot.trainable)
        self.last_round = None

    def _step(self, update: Round) -> None:
        result = update.result
        if update.is_replayed:  # The user's code has not run at the steps that we missed.
            self.replica.train_only(update.trainable)
        notes = [Ballot.of(result, contributor).note for contributor in result.weights]
        with self.replica.settings.agreed_on(elect(result, "settings")[0]) as overruled:
            self._work.apply(_indices(update.trainable), update.means, notes)
        self.replica.buffers.agree_on(update.buffers.items())
        self.last_round = result
        is_outvoted = bool(overruled) and not update.is_replayed
        if is_outvoted and not self._was_outvoted:
            logger.warning(
                "step %d is taken with the settings of most peers, and not with ours: %s",
                update.history.step,
                "; ".join(f"{name} is {to}, not {ours}" for name, (ours, to) in overruled.items()),
            )
        self._was_outvoted = is_outvoted


def _indices(trainable: bytes) -> list[int]:
    return [index for index, is_trainable in enumerate(trainable) if is_trainable]
