"""Defines the one part of the local state that other threads touch.

The training thread changes the shared state only inside `changing`, which holds the lock that a
snapshot takes. So a snapshot is of exactly one step. If a change is cut short by an error, the
state is torn: it gets a history that no other peer has, and must not be served or saved.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random

import torch

from peergrad.averaging import PackedState
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._local._kept_means import kept_forms
from peergrad.optim._local._limits import LocalLimits
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description, RunIdentity
from peergrad.optim._state._history import History
from peergrad.optim._state._shards import is_sharded
from peergrad.optim._state._state import digest_of, whole
from peergrad.optim._state._tree import layout_of
from peergrad.optim._strategy._algorithm import Algorithm, StepSpec
from peergrad.utils import ProtocolError, deferring_signals


class StateSource:
    """A source serves the shared state, and checks what donors send. Any thread may read it."""

    def __init__(
        self,
        replica: Replica,
        algorithm: Algorithm,
        loop: InnerLoop,
        run: RunIdentity,
        *,
        lock: threading.Lock,
        random: Random,
        limits: LocalLimits,
    ) -> None:
        self._replica = replica
        self._algorithm = algorithm
        self._loop = loop
        self._lock = lock
        self._random = random
        self._limits = limits
        state = whole(loop.state())
        self.description = Description.of(state, run)
        self.history = History(digest=digest_of(state)).branch(run.digest() + replica.trainable)
        self.is_changing = self.is_torn = False
        self.is_sharded = replica.is_sharded
        """If so, only the training thread may take a snapshot, since all ranks must gather it."""
        self.before_gathering: Callable[[], None] = lambda: None
        """The first rank calls on the others with it."""

    @contextmanager
    def changing(self, history: History) -> Iterator[None]:
        """Only the training thread enters it. The block must take the state to `history`."""
        with deferring_signals(), self._lock:
            try:
                self.is_changing = True
                yield
                self.history, self.is_torn = history, False
            except BaseException:
                self.history, self.is_torn = self.history.branch(self._random.randbytes(16)), True
                raise
            finally:
                self.is_changing = False

    def snapshot(self) -> Snapshot:
        """Returns a copy that later steps leave alone."""
        if self.is_sharded:
            self.before_gathering()
        with self._lock:
            state = self._replica.lasting(self._loop.shared_state())
            return Snapshot(self.history, state, self._replica.trainable)

    def reusable_weights(self) -> list[torch.Tensor | None]:
        """Returns our tensor for each of a snapshot's first ones, which we may hold already."""
        return [None if is_sharded(each) else each for each in self._replica.weights.values()]

    def round_bytes(self, *, contributors: int) -> int:
        """Returns how much the next round would take to replay."""
        plan = self._algorithm.plan(StepSpec.of(self._replica.trainable, self.history.step))
        forms = kept_forms(plan, contributors)
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in forms)

    def check_snapshot(self, snapshot: Snapshot) -> None:
        """Raises `ProtocolError` or `MismatchError` unless it fits. It reads no tensor's values."""
        theirs, limits = Description.of(snapshot.state, self.description.run), self._limits
        if theirs.digest() != self.description.digest():
            raise ProtocolError("its snapshot is not of the model that it announced")
        # Only their names show that parameters of equal shapes are in another order.
        self.description.require_like(theirs, "the run")
        if len(snapshot.trainable or b"") != len(self._replica.parameters):
            raise ProtocolError("a snapshot does not say which parameters are trained")
        if not self._algorithm.fits(snapshot.state["strategy"]):
            raise ProtocolError("in a snapshot, the strategy's state does not fit the model")
        weight_bytes = sum(weight.nbytes for weight in snapshot.state["weights"].values())
        limit = limits.max_state_bytes_per_weight_byte * weight_bytes + limits.state_allowance_bytes
        if sum(tensor.nbytes for tensor in PackedState.of(snapshot.state).tensors) > limit:
            raise ProtocolError(f"a snapshot is larger than {limit:,} bytes")

    def check_round(self, update: Round) -> None:
        """Raises `ProtocolError` unless it fits. It reads no values, which `Round.verify` does."""
        if len(update.trainable) != len(self._replica.parameters):
            raise ProtocolError("a replayed round does not fit the model")
        plan = self._algorithm.plan(StepSpec.of(update.trainable, update.parent.step))
        forms = list(kept_forms(plan, len(update.result.weights)))
        buffers = dict(enumerate(self._replica.buffers.layouts))
        if [(each.dtype, each.shape) for each in update.means] != forms or any(
            layout_of(each) != buffers.get(index) for index, each in update.buffers.items()
        ):
            raise ProtocolError("a replayed round does not fit the model")
