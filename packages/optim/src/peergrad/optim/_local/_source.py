"""Defines the one part of the local state that other threads touch.

The training thread changes the shared state only while it holds the lock that a snapshot takes. So
a snapshot is of exactly one step. The user's code takes no lock, so each copy is compared with the
step's seal. If a change is cut short by an error, the state is torn: it gets a history that no
other peer has, and must not be served or saved.

The lock is free once a step's kernels are queued, so other threads read a device behind `fence`.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from random import Random

import torch

from peergrad.averaging import DeclinedError, Device, Fence, is_out_of_memory
from peergrad.optim._checkpoint._digests import digests
from peergrad.optim._edits._watch import EditedError, EditWatch, Seal, awaiting_vote
from peergrad.optim._exchange._kept_means import kept_forms
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._local._limits import LocalLimits
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._rounds import step_spec
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._description import Description, RunIdentity
from peergrad.optim._state._fingerprints import abridge
from peergrad.optim._state._history import History
from peergrad.optim._state._shards import gather, is_sharded
from peergrad.optim._state._state import State, digest_of, outline
from peergrad.optim._state._tree import digest_of_tree, layout_of, tensor_bytes, tensors_in
from peergrad.utils import ProtocolError, UsageError, deferring_signals, map_leaves


class StateSource:
    """A source serves the shared state, and checks what donors send. Any thread may read it."""

    def __init__(
        self,
        replica: Replica,
        loop: InnerLoop,
        watch: EditWatch,
        ranks: Ranks,
        run: RunIdentity,
        *,
        lock: "threading.RLock",
        random: Random,
        limits: LocalLimits,
    ) -> None:
        self._replica = replica
        self._loop = loop
        self._watch = watch
        self._ranks = ranks
        self._lock = lock
        self._random = random
        self._limits = limits
        self.description = replica.describe(run)
        start = digest_of_tree([run.digest(), run.codecs, replica.trainable])
        state = loop.shared_state()
        self._marks = _marks_of(state["weights"], watch.seal.fingerprints)
        """A seal has only a rank's shards, so these are the wholes' last known fingerprints."""
        self.history = History(digest=_first_digest(state, self._marks)).branch(start)
        self.is_changing = self.is_torn = False
        self.edits_accepted_after: History | None = None
        """The round after this has accepted our edits. The training thread may not know yet."""
        self.is_sharded = replica.is_sharded
        """If so, only the training thread may take a snapshot, since all ranks must gather it."""
        self.tell_ranks: Callable[..., None] = lambda *command: None
        """The first rank calls on the others with it, before it gathers."""
        self._disproved: frozenset[str] = frozenset()
        """Since our last step, these weights have turned out not to be what its seal says."""
        self.note_stream()

    def note_stream(self) -> None:
        """The training thread calls this whenever it may have gone over to another stream."""
        weights = {each.device: each for each in self._replica.weights.values()}
        self.fence = Fence(weights.values())
        self.is_single_threaded = any(Device.of(each).is_single_threaded for each in weights)
        """If so, no thread but the training one may read a weight."""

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
                self.history, self.is_torn, self._disproved = history, False, frozenset()
            except BaseException:
                if not is_undone():
                    self.history = self.history.branch(self._random.randbytes(16))
                    self.is_torn = True
                raise
            finally:
                self.is_changing = False
                self.note_stream()

    def branch_off(self, *, level_with: History) -> None:
        """Gives a state that is whole, but may differ from the others', a history of its own."""
        history = self.history.branch(self._random.randbytes(16))
        self.history = replace(history, samples=level_with.samples, stage=level_with.stage)

    def snapshot(self, *, with_edits: bool = False) -> Snapshot:
        """Returns a copy that later steps leave alone, or raises `DeclinedError`.

        It shares its frozen weights with the model, and leaves out those that are sharded. Only the
        training thread may ask for one `with_edits`, which has our open edits in it.
        """
        if self.is_sharded:
            if self._watch.seal.open_edits and not with_edits:  # Only this rank hears of rounds.
                raise DeclinedError(awaiting_vote(self._watch.seal.open_edits))
            self.tell_ranks("snapshot", with_edits)
        with self._declining():
            return self._snapshot(with_edits=with_edits)

    def marks_at(self, indices: Iterable[int]) -> dict[str, bytes]:
        """Returns the short fingerprints that these weights should have. It reads no values."""
        names = list(self._replica.weights)
        return {names[i]: self._mark_of(names[i]) for i in indices if i < len(names)}

    def frozen_weights(self, marks: Mapping[str, bytes]) -> list[torch.Tensor]:
        """Returns the model's own tensors, or raises `DeclinedError` if they have changed."""
        sealed = {name: self._watch.seal.fingerprints.get(name, b"") for name in marks}
        if any(abridge(sealed[name]) != mark for name, mark in marks.items()):
            raise DeclinedError("its frozen weights have just changed")
        weights = {name: self._replica.weights[name].detach() for name in marks}
        with self._declining(), self.fence.in_order():
            self._watch.require_sealed(Seal(sealed), weights)
        return list(weights.values())

    def whole_frozen_weight(self, name: str, mark: bytes) -> torch.Tensor:
        """Is `frozen_weights` for one that may be sharded, and so for the training thread."""
        if not is_sharded(weight := self._replica.weights[name]):
            return self.frozen_weights({name: mark})[0]
        self.tell_ranks("gather", name)
        whole: torch.Tensor = gather(weight)
        if _marks_of({name: whole}, {})[name] != mark:
            raise DeclinedError(f"{name} changed outside step()")
        return whole

    def lacking(self, snapshot: Snapshot) -> dict[int, torch.Tensor | None]:
        """Returns the weights that it leaves out and we need, with ours if a part of that may do.

        It goes by our seal and reads no values, so `holds` must bear it out before a load.
        """
        weights, unsure = self._replica.weights, self._disproved.union(list(self._watch.edits))
        return {
            index: None if is_sharded(weights[name]) else weights[name]
            for index, name in self.names_of_left_out(snapshot).items()
            if name in unsure or self._mark_of(name) != snapshot.frozen[index]
        }

    def names_of_left_out(self, snapshot: Snapshot) -> dict[int, str]:
        """Our names may differ from the donor's, and our order until we have its groups."""
        if not (indices := snapshot.left_out):
            return {}
        replica, theirs = self._replica, Description.of(snapshot.state, self.description.run)
        names = list(replica.groups.weights(replica.groups_like(theirs)))
        return {index: names[index] for index in indices}

    def holds(self, marks: Mapping[str, bytes]) -> bool:
        """Tells whether these weights have these short fingerprints. All ranks must call it."""
        found = _marks_of({name: self._replica.weights[name] for name in marks}, {})
        misses = self._ranks.add_up([found[name] != mark for name, mark in marks.items()])
        self._disproved = self._disproved.union(compress(marks, misses))
        return not any(misses)

    def note_frozen(self, snapshot: Snapshot) -> None:
        """Call it when the model has the frozen weights of this snapshot, in its order."""
        names = list(self._replica.weights)
        self._marks = self._marks | {names[i]: mark for i, mark in snapshot.frozen.items()}

    def reusable_weights(self) -> list[torch.Tensor | None]:
        """Returns our tensor for each of a snapshot's first ones, which we may hold already."""
        # Reading a live buffer's memory would keep its module from ever resizing it.
        agreed = self._replica.buffers.agreed
        weights = (agreed.get(name, each) for name, each in self._replica.weights.items())
        return [None if is_sharded(each) else each for each in weights]

    def estimate_snapshot_bytes(self) -> int:
        """It counts three float32 values for each trained one, as AdamW has."""
        return 12 * sum(each.numel() for each in self._replica.parameters if each.requires_grad)

    def round_bytes(self, *, contributors: int) -> int:
        """Returns how much the next round would take to replay."""
        trainable = self._replica.trainable[: self._parameter_count]
        plan = self._strategy.plan(step_spec(trainable, self.history.step))
        forms = kept_forms(plan, contributors)
        return sum(math.prod(shape) * dtype.itemsize for dtype, shape in forms)

    def require_like(self, theirs: Description, source: str) -> None:
        """Raises `MismatchError` unless we could load their state, with any groups it has added."""
        self._replica.describe(self.description.run, like=theirs).require_like(theirs, source)

    def check_snapshot(self, snapshot: Snapshot) -> None:
        """Raises `ProtocolError` or `MismatchError` unless it fits. It reads no tensor's values."""
        state = snapshot.state
        theirs = Description.of(state, self.description.run._replace(codecs=snapshot.codecs))
        ours = self._replica.describe(self.description.run, like=theirs)
        their_names = dict(zip(ours.weights, theirs.weights, strict=False))
        buffers = [their_names[name] for name in ours.buffers if name in their_names]
        if (
            ours.kinds == theirs.kinds
            and replace(theirs, buffers=buffers).digest() != ours.digest()
        ):
            raise ProtocolError("its snapshot is not of the model that it announced")
        ours.require_like(theirs, "the run")
        if not self._replica.buffers.agreed.keys().isdisjoint(
            name for index, name in enumerate(ours.weights) if index in snapshot.frozen
        ):
            raise ProtocolError("a snapshot takes a buffer for a frozen weight")
        if len(snapshot.trainable or b"") != sum(map(len, theirs.groups)):
            raise ProtocolError("a snapshot does not say which parameters are trained")
        if not self.can_load_strategy(state):
            raise ProtocolError("in a snapshot, the strategy's state does not fit the model")
        self._require_bounded("a snapshot", state)

    def can_load_strategy(self, state: State) -> bool:
        """The strategy of a state with other groups than ours can be judged only as it loads."""
        return not self.has_groups_of(state) or self._strategy.fits(state["strategy"])

    def has_groups_of(self, state: State) -> bool:
        sizes = [len(group["params"]) for group in state["optimizer"]["param_groups"]]
        return bool(sizes == self.description.kinds["group_sizes"])

    def check_round(self, update: Round) -> None:
        """Raises `ProtocolError` unless it may fit. It reads no values, as `Round.verify` does."""
        weights, buffers = range(len(self._replica.weights)), self._replica.buffers
        is_sound = all(index in weights for index in update.patches) and all(
            buffers.can_take(index, value) for index, value in update.buffers.items()
        )
        # The steps before it may add parameters, so a round with more must be checked again.
        is_later = self._parameter_count < len(update.trainable) <= len(weights)
        if not (is_sound and (is_later or self.has_means_of(update))):
            raise ProtocolError("a replayed round does not fit the model")
        self._require_bounded("a round", [update.means * is_later, update.buffers, update.patches])

    def has_means_of(self, update: Round) -> bool:
        """Tells whether a round's means are those that our strategy plans for it."""
        if update.is_empty:
            return True
        if not 0 < len(update.trainable) <= self._parameter_count:
            return False
        plan = self._strategy.plan(update.step_spec)
        forms = kept_forms(plan, len(update.result.weights))
        return [(each.dtype, each.shape) for each in update.means] == list(forms)

    @property
    def _strategy(self) -> StrategyRunner:
        return self._loop.strategy

    @property
    def _parameter_count(self) -> int:
        """While groups are being added, the replica has more than the algorithm knows."""
        return sum(map(len, self.description.groups))

    @contextmanager
    def _declining(self) -> Iterator[None]:
        try:
            yield
        except EditedError as error:
            raise DeclinedError(error.cause) from None
        except UsageError as error:
            raise DeclinedError(str(error)) from None
        except RuntimeError as error:
            if self.is_sharded or not is_out_of_memory(error):  # Other ranks would wait for ours.
                raise
            raise DeclinedError("it has too little memory to read its state") from None

    def _snapshot(self, *, with_edits: bool) -> Snapshot:
        replica, watch = self._replica, self._watch
        with self._lock, self.fence.in_order():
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
            frozen = self._frozen_marks(seal)
            state["weights"] |= seal.copies
            state["weights"] |= {
                name: torch.empty(each.shape, dtype=each.dtype, device="meta")
                for name, each in state["weights"].items()
                if name in frozen and is_sharded(each)
            }
            snapshot = Snapshot(
                history=self.history,
                state=replica.lasting(state, shared=[*frozen, *seal.copies]),
                trainable=replica.usual_trainable,
                toggled=replica.toggled,
                codecs=self.description.run.codecs,
                frozen={indices[name]: mark for name, mark in frozen.items()},
                open_edits={indices[name]: watch.edits[name] for name in watch.edits if with_edits},
            )
            self.note_frozen(snapshot)
        if not self.is_sharded:
            with self.fence.in_order():
                watch.require_sealed(seal, snapshot.state["weights"])
        return snapshot

    def _frozen_marks(self, seal: Seal) -> dict[str, bytes]:
        # A GAN freezes its critic between two of its steps, and the next one changes it.
        trained = compress(self._replica.weights, self._replica.usual_trainable)
        constant = self._watch.constant().difference(trained, seal.copies)
        names = sorted(seal.fingerprints)
        doubts: Sequence[int] = [name not in constant for name in names]
        if self.is_sharded:  # Each rank has watched only its own shards.
            doubts = self._ranks.add_up(doubts)
        frozen = (name for name, doubt in zip(names, doubts, strict=True) if not doubt)
        return _marks_of({n: self._replica.weights[n] for n in frozen}, seal.fingerprints)

    def _mark_of(self, name: str) -> bytes:
        if is_sharded(self._replica.weights[name]):
            return self._marks[name]
        return abridge(self._watch.seal.fingerprints.get(name, b""))

    def _require_bounded(self, what: str, tree: object) -> None:
        weight_bytes = sum(weight.nbytes for weight in self._replica.weights.values())
        limits = self._limits
        limit = limits.max_state_bytes_per_weight_byte * weight_bytes + limits.state_allowance_bytes
        if tensor_bytes(tree) > limit:
            raise ProtocolError(f"{what} is larger than {limit:,} bytes")


def _marks_of(tensors: Mapping[str, torch.Tensor], known: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns their short fingerprints, which are all that leaves a device. All ranks call it."""
    return {name: bytes.fromhex(each) for name, each in digests(tensors, known).items()}


def _first_digest(state: State, weight_marks: Mapping[str, bytes]) -> bytes:
    weights = {n: (layout_of(each), weight_marks[n]) for n, each in state["weights"].items()}
    rest = outline(state | {"weights": {}})
    marks = _marks_of({str(id(each)): each for each in tensors_in(rest)}, {})
    marked = map_leaves(
        rest, lambda x: (layout_of(x), marks[str(id(x))]) if torch.is_tensor(x) else x
    )
    optimizer = marked["optimizer"] | {"param_groups": rest["optimizer"]["param_groups"]}
    return digest_of(marked | {"weights": weights, "optimizer": optimizer})
