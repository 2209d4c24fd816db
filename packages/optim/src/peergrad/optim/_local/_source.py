"""Defines the one part of the local state that other threads touch.

The training thread changes the shared state only while it holds the lock that a snapshot takes. So
a snapshot is of exactly one step. The user's code takes no lock, so each copy is compared with the
step's seal. If a change is cut short by an error, the state is torn: it gets a history that no
other peer has, and must not be served or saved.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import torch

from peergrad.averaging import DeclinedError
from peergrad.optim._edits._watch import EditedError, EditWatch, awaiting_vote
from peergrad.optim._exchange._kept_means import kept_forms
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._local._limits import LocalLimits
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description, RunIdentity
from peergrad.optim._state._fingerprints import abridge
from peergrad.optim._state._history import History
from peergrad.optim._state._shards import is_sharded
from peergrad.optim._state._state import State, digest_of, whole
from peergrad.optim._state._tree import digest_of_tree, tensor_bytes
from peergrad.optim._strategy._algorithm import Algorithm, StepSpec
from peergrad.utils import ProtocolError, UsageError, deferring_signals


class StateSource:
    """A source serves the shared state, and checks what donors send. Any thread may read it."""

    def __init__(
        self,
        replica: Replica,
        loop: InnerLoop,
        watch: EditWatch,
        run: RunIdentity,
        *,
        lock: "threading.RLock",
        random: Random,
        limits: LocalLimits,
    ) -> None:
        self._replica = replica
        self._loop = loop
        self._watch = watch
        self._lock = lock
        self._random = random
        self._limits = limits
        self.description = replica.describe(run)
        start = digest_of_tree([run.digest(), run.codecs, replica.trainable])
        self.history = History(digest=digest_of(whole(loop.state()))).branch(start)
        self.is_changing = self.is_torn = False
        self.edits_accepted_after: History | None = None
        """The round after this has accepted our edits. The training thread may not know yet."""
        self.is_sharded = replica.is_sharded
        """If so, only the training thread may take a snapshot, since all ranks must gather it."""
        self.before_gathering: Callable[[bool], None] = lambda with_edits: None
        """The first rank calls on the others with it."""

    @property
    def version(self) -> object:
        """A snapshot that was declined is worth another try once this has changed."""
        return self.history, self._watch.seal.open_edits, self.edits_accepted_after

    @contextmanager
    def changing(
        self, history: History, *, is_undone: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        """Only the training thread enters it. The block must take the state to `history`.

        If it raises, `is_undone` tells whether it has left the state as it was.
        """
        with deferring_signals(), self._lock:
            try:
                self.is_changing = True
                yield
                self.history, self.is_torn = history, False
            except BaseException:
                if not is_undone():
                    self.history = self.history.branch(self._random.randbytes(16))
                    self.is_torn = True
                raise
            finally:
                self.is_changing = False

    def branch_off(self, *, samples: int) -> None:
        """Gives a state that is whole, but may differ from the others', a history of its own."""
        self.history = replace(self.history.branch(self._random.randbytes(16)), samples=samples)

    def snapshot(self, *, with_edits: bool = False) -> Snapshot:
        """Returns a copy that later steps leave alone, or raises `DeclinedError`.

        Only the training thread may ask for one `with_edits`, which has our open edits in it.
        """
        if self.is_sharded:
            if self._watch.seal.open_edits and not with_edits:  # Only this rank hears of rounds.
                raise DeclinedError(awaiting_vote(self._watch.seal.open_edits))
            self.before_gathering(with_edits)
        try:
            return self._snapshot(with_edits=with_edits)
        except EditedError as error:
            raise DeclinedError(error.cause) from None
        except UsageError as error:
            raise DeclinedError(str(error)) from None

    def reusable_weights(self) -> list[torch.Tensor | None]:
        """Returns our tensor for each of a snapshot's first ones, which we may hold already."""
        # Reading a live buffer's memory would keep its module from ever resizing it.
        agreed = self._replica.buffers.agreed
        weights = (agreed.get(name, each) for name, each in self._replica.weights.items())
        return [None if is_sharded(each) else each for each in weights]

    def round_bytes(self, *, contributors: int) -> int:
        """Returns how much the next round would take to replay."""
        trainable = self._replica.trainable[: len(self.description.run.codecs)]
        plan = self._algorithm.plan(StepSpec.of(trainable, self.history.step))
        forms = kept_forms(plan, contributors)
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in forms)

    def require_like(self, theirs: Description, source: str) -> None:
        """Raises `MismatchError` unless we could load their state, with any groups it has added."""
        self._replica.describe(self.description.run, like=theirs).require_like(theirs, source)

    def check_snapshot(self, snapshot: Snapshot) -> None:
        """Raises `ProtocolError` or `MismatchError` unless it fits. It reads no tensor's values."""
        state = snapshot.state
        theirs = Description.of(state, self.description.run._replace(codecs=snapshot.codecs))
        ours = self._replica.describe(theirs.run, like=theirs)
        their_names = dict(zip(ours.weights, theirs.weights, strict=False))
        buffers = [their_names[name] for name in ours.buffers if name in their_names]
        if (
            ours.kinds == theirs.kinds
            and replace(theirs, buffers=buffers).digest() != ours.digest()
        ):
            raise ProtocolError("its snapshot is not of the model that it announced")
        self.require_like(theirs, "the run")
        if len(snapshot.trainable or b"") != sum(map(len, theirs.groups)):
            raise ProtocolError("a snapshot does not say which parameters are trained")
        if not self.can_load_strategy(state):
            raise ProtocolError("in a snapshot, the strategy's state does not fit the model")
        self._require_bounded("a snapshot", state)

    def can_load_strategy(self, state: State) -> bool:
        """The strategy of a state with other groups than ours can be judged only as it loads."""
        sizes = [len(group["params"]) for group in state["optimizer"]["param_groups"]]
        is_regrouped = sizes != self.description.kinds["group_sizes"]
        return is_regrouped or self._algorithm.fits(state["strategy"])

    def check_round(self, update: Round) -> None:
        """Raises `ProtocolError` unless it may fit. It reads no values, as `Round.verify` does."""
        weights, buffers = range(len(self._replica.weights)), self._replica.buffers
        is_sound = all(index in weights for index in update.patches) and all(
            buffers.can_take(index, value) for index, value in update.buffers.items()
        )
        # The steps before it may add parameters, so a round with more must be checked again.
        is_later = len(self.description.run.codecs) < len(update.trainable) <= len(weights)
        if not (is_sound and (is_later or self.has_means_of(update))):
            raise ProtocolError("a replayed round does not fit the model")
        self._require_bounded("a round", [update.means * is_later, update.buffers, update.patches])

    def has_means_of(self, update: Round) -> bool:
        """Tells whether a round's means are those that our strategy plans for it."""
        if not 0 < len(update.trainable) <= len(self.description.run.codecs):
            return False
        plan = self._algorithm.plan(StepSpec.of(update.trainable, update.parent.step))
        forms = kept_forms(plan, len(update.result.weights))
        return [(each.dtype, each.shape) for each in update.means] == list(forms)

    @property
    def _algorithm(self) -> Algorithm:
        return self._loop.algorithm

    def _snapshot(self, *, with_edits: bool) -> Snapshot:
        replica, watch = self._replica, self._watch
        with self._lock:
            if self.is_torn:
                raise DeclinedError("an error has cut its last step short")
            seal = watch.seal_with_edits() if with_edits else watch.seal
            if seal.open_edits and self.edits_accepted_after != self.history:
                raise DeclinedError(awaiting_vote(seal.open_edits))
            if self.is_sharded:
                watch.require_sealed_on_all_ranks(seal)
            else:
                watch.require_no_known_edit(seal)
            replica.require_portable()
            state, indices = (
                self._loop.shared_state(),
                {n: i for i, n in enumerate(replica.weights)},
            )
            constant = [] if self.is_sharded else sorted(watch.constant() - seal.copies.keys())
            state["weights"] |= seal.copies
            snapshot = Snapshot(
                history=self.history,
                state=replica.lasting(state, shared=[*constant, *seal.copies]),
                trainable=replica.usual_trainable,
                toggled=replica.toggled,
                codecs=self.description.run.codecs,
                uncopied={indices[name]: abridge(seal.fingerprints[name]) for name in constant},
                open_edits={indices[name]: watch.edits[name] for name in watch.edits if with_edits},
            )
        if not self.is_sharded:
            watch.require_sealed(seal, snapshot.state["weights"])
        return snapshot

    def _require_bounded(self, what: str, tree: object) -> None:
        weight_bytes = sum(weight.nbytes for weight in self._replica.weights.values())
        limits = self._limits
        limit = limits.max_state_bytes_per_weight_byte * weight_bytes + limits.state_allowance_bytes
        if tensor_bytes(tree) > limit:
            raise ProtocolError(f"{what} is larger than {limit:,} bytes")
