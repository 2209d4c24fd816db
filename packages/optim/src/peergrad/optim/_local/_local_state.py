"""One rank's part in training: its batches, and the steps that it applies. It knows no network."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from peergrad.averaging import PackedState, RoundResult, keeping_subnormals
from peergrad.optim._checkpoint._format import from_checkpoint, to_checkpoint
from peergrad.optim._checkpoint._validate import require_fit
from peergrad.optim._local._agreed_model import AgreedModel
from peergrad.optim._local._duplicates import Fingerprinter
from peergrad.optim._local._idle_batches import Fault, IdleBatches
from peergrad.optim._local._updates import Contribution, Round, Snapshot, Update
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._state import State, digest_of, outline, whole
from peergrad.optim._state._tree import copy_to_cpu, digest_of_tree, layout_of
from peergrad.optim._strategy._algorithm import Agenda, Outcome
from peergrad.optim._strategy._round_metadata import RoundMetadata, majority
from peergrad.optim._strategy._run_config import RunConfig
from peergrad.optim._strategy._trigger import Goal, Tally, Timing
from peergrad.utils import MismatchError, ProtocolError, UsageError, deferring_signals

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


class LocalState:
    def __init__(self, replica: Replica, config: RunConfig, ranks: Ranks) -> None:
        self.replica = replica
        self.config = config
        self._ranks = ranks
        self._work = config.strategy._start(replica, ranks, config.max_grad_norm)
        self.agreed_model = AgreedModel(replica, self._work)
        # Held while the state and its history disagree, so that a snapshot is of exactly one step.
        self._lock = threading.Lock()
        self._is_changing = self._was_outvoted = False
        self.is_torn = False
        """Whether an error has left the state part of the way through a step or a load."""
        self.idle_batches = IdleBatches()
        self._fingerprinter = Fingerprinter()
        self._fingerprint: Any = None
        state = self._state()
        self.description = Description.of(state, str(config))
        self.history = History(digest=digest_of(state)).branch(
            str(config).encode() + replica.trainable
        )
        self.last_round: RoundResult | None = None
        self._expected: History | None = None
        self._trained_a_step_ago = replica.trainable

    @property
    def tally(self) -> Tally:
        return self._work.tally

    @property
    def goal(self) -> Goal:
        return self._work.goal

    @property
    def takes_local_steps(self) -> bool:
        return self._work.takes_local_steps

    def add_batch(self, batch: Batch) -> int:
        """Returns the samples that it counted, over all ranks, as far as the host knows."""
        gradients = self.replica.gradients()
        samples, ranks_with_gradients, overflows = self._ranks.add_up(
            [batch.samples, bool(gradients), batch.has_overflowed]
        )
        self.idle_batches.note(Fault.NO_GRADIENTS, not ranks_with_gradients)
        self.idle_batches.note(Fault.OVERFLOW, bool(overflows))
        if overflows or not ranks_with_gradients:
            return 0
        self._fingerprinter.add(gradients.values(), batch.scale, index=self.tally.batches)
        with deferring_signals(), self._moving():
            is_finite = self._work.add_batch(gradients, samples, batch.scale)
        self._note_batches([] if is_finite is None else [is_finite])
        return 0 if is_finite is False else samples

    def check_batches(self) -> None:
        """Waits for the device, and takes the batches that were not finite out of `tally`."""
        with deferring_signals():
            self._note_batches(self._work.check_batches())

    def drop_batches(self) -> None:
        with self._moving():
            self._work.clear()

    def contribute(self) -> Contribution:
        """Hands the batches so far over to a round. Later ones count toward the next."""
        self.replica.require_same_parameters()
        self.replica.outside_parameters.require_unchanged(self._ranks)
        samples, trainable = self.tally.samples, self.replica.trainable
        buffers, changed = self.replica.buffers.take(overlaps=self.config.overlap)
        self._fingerprint = self._fingerprinter.take(samples=samples)
        with self._moving():
            cargo = self._work.take(self._agenda(trainable))
        return Contribution(
            samples=samples,
            trainable=trainable,
            cargo=cargo,
            buffers=buffers,
            changed_buffers=changed,
        )

    def abstain(self) -> Contribution:
        """For an overlapped round that the others have called from a step before ours."""
        trainable = self._trained_a_step_ago
        return Contribution(
            samples=0,
            trainable=trainable,
            cargo=self._work.blank(self._agenda(trainable)),
            buffers=copy_to_cpu(list(self.replica.buffers.agreed.values())),
            changed_buffers=[],
        )

    def metadata(self, note: Any, trainable: bytes, timing: Timing | None = None) -> RoundMetadata:
        digest = None
        if self.history.step % STEPS_A_COMPARISON == 0:
            weights = self._work.agreed_weights(self._agenda(trainable))
            digest = digest_of_tree(list(map(digest_of_tree, weights)))
        settings, report = self.replica.settings.propose(), self._work.report(timing)
        fingerprint, self._fingerprint = self._fingerprint, None
        return RoundMetadata(note, settings, digest, report, fingerprint)

    def expect(self, held: Round) -> None:
        """For a round that will be applied only once we have contributed to the next."""
        with deferring_signals():
            self._take_in(held)
            self._expected = held.history

    def apply(self, update: Update) -> None:
        if isinstance(update, Snapshot):
            self.replica.require_loadable(update.state)
            change = partial(self._load, update)
        else:
            change = partial(self._step, update, self._outcome_of(update))
        with self._changing():
            # It may use another thread, which would not be in step with a device's stream.
            if all(weight.is_cpu for weight in self.replica.weights.values()):
                keeping_subnormals(change)
            else:
                change()
            self.history = update.history

    def checkpoint(self) -> dict[str, Any]:
        if self._is_changing:
            raise UsageError("the state is part of the way through a step; save it after step()")
        if self.is_torn:
            raise UsageError(
                "a step was cut short by an error, so the state is part of the way through it; "
                "save another peer's, or go on with step(), which loads theirs if there is one"
            )
        return to_checkpoint(self.history, self._state(), shares_moments=not self.takes_local_steps)

    def read_checkpoint(self, checkpoint: object) -> Snapshot:
        """Raises unless `apply` can take it."""
        history, state, is_edited = from_checkpoint(
            checkpoint, shares_moments=not self.takes_local_steps
        )
        theirs = Description.of(state, self.description.strategy)
        self.description.require_like(theirs, "the checkpoint")
        if is_edited:
            require_fit(state, outline(self.replica.state()))
        if not self._work.fits(state):
            raise MismatchError("in the checkpoint, the strategy's state does not fit the model")
        self.replica.require_loadable(state)
        return Snapshot(history, copy_to_cpu(state))

    # On any thread.

    def round_bytes(self, *, contributors: int) -> int:
        slots = self._work.slots(self._agenda(self.replica.trainable))
        return sum(slot.kept_bytes(contributors) for slot in slots)

    def snapshot(self) -> Snapshot:
        """A sharded replica must be asked on the training thread, since it gathers."""
        with self._lock:
            state = self.replica.lasting(self._work.shared_state())
            return Snapshot(self.history, state, self.replica.trainable)

    def check_snapshot(self, snapshot: Snapshot) -> None:
        theirs = Description.of(snapshot.state, self.description.strategy)
        if theirs.digest() != self.description.digest():
            raise ProtocolError("its snapshot is not of the model that it announced")
        # Only their names show that parameters of equal shapes are in another order.
        self.description.require_like(theirs, "the run")
        if len(snapshot.trainable or b"") != len(self.replica.parameters):
            raise ProtocolError("a snapshot does not say which parameters are trained")
        if not self._work.fits(snapshot.state):
            raise ProtocolError("in a snapshot, the strategy's state does not fit the model")
        weight_bytes = sum(weight.nbytes for weight in snapshot.state["weights"].values())
        limit = MAX_STATE_BYTES_A_WEIGHT_BYTE * weight_bytes + STATE_ALLOWANCE_BYTES
        if sum(tensor.nbytes for tensor in PackedState.of(snapshot.state).tensors) > limit:
            raise ProtocolError(f"a snapshot is larger than {limit:,} bytes")

    def check_round(self, update: Round) -> None:
        buffers = dict(enumerate(self.replica.buffers.layouts))
        if len(update.trainable) != len(self.replica.parameters):
            raise ProtocolError("a replayed round does not fit the model")
        slots = self._work.slots(Agenda.of(update.trainable, update.parent.step))
        layouts = [slot.kept_layout(len(update.result.weights)) for slot in slots]
        if list(map(layout_of, update.means)) != layouts or any(
            layout_of(each) != buffers.get(index) for index, each in update.buffers.items()
        ):
            raise ProtocolError("a replayed round does not fit the model")

    def _state(self) -> State:
        return whole(self._work.state())

    def _note_batches(self, are_finite: list[bool]) -> None:
        for is_finite in are_finite:
            self.idle_batches.note(Fault.NOT_FINITE, not is_finite)
        if count := are_finite.count(False):
            which = "a batch is" if count == 1 else f"{count} batches are"
            logger.warning("%s left out, since the gradients are not finite", which)

    def _agenda(self, trainable: bytes) -> Agenda:
        return Agenda.of(trainable, self.history.step)

    def _moving(self) -> AbstractContextManager[object]:
        """Local steps leave the shared state alone, but change what a snapshot reads it from."""
        return self._lock if self.takes_local_steps else nullcontext()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with deferring_signals(), self._lock:
            try:
                self._is_changing = True
                yield
            except BaseException:
                # Whatever we hold now must not pass for the others' state.
                self.history = self.history.branch(secrets.token_bytes(16))
                self.is_torn = True
                raise
            finally:
                self._is_changing = False
            self.is_torn = False

    def _load(self, snapshot: Snapshot) -> None:
        self._work.load(snapshot.state, is_checkpoint=snapshot.trainable is None)
        self._follow_missed_round(snapshot.trainable or self.replica.trainable)
        self.last_round, self._expected = None, None
        self._trained_a_step_ago = self.replica.trainable

    def _take_in(self, update: Round) -> None:
        """The part of a round that the batches after it need, even before its step is taken."""
        if update.is_replayed:
            self._follow_missed_round(update.trainable)
        self.replica.buffers.merge(update.buffers, is_ours=not update.is_replayed)

    def _follow_missed_round(self, trainable: bytes) -> None:
        """The user's code, which may freeze parameters, has not run at the steps that we missed."""
        self.replica.train_only(trainable)
        self._work.forget_errors()

    def _outcome_of(self, update: Round) -> Outcome:
        result, agenda = update.result, self._agenda(update.trainable)
        weights = [result.weights[peer] for peer in sorted(result.weights)]
        kept = zip(self._work.slots(agenda), update.means, strict=True)
        return Outcome(
            agenda=agenda,
            means=[slot.mean_of(each, weights) for slot, each in kept],
            samples=update.samples,
            ballots=[RoundMetadata.of(result, peer) for peer in sorted(result.weights)],
            settings=majority(result, "settings")[0],
        )

    def _step(self, update: Round, outcome: Outcome) -> None:
        if update.history != self._expected:
            self._take_in(update)
        self._trained_a_step_ago = self.replica.trainable
        overruled = self._work.apply(outcome)
        self.replica.buffers.agree_on(update.buffers)
        self.idle_batches.note_global_step()
        self.last_round = update.result
        is_outvoted = bool(overruled) and not update.is_replayed
        if is_outvoted and not self._was_outvoted:
            logger.warning(
                "step %d is taken with the settings of most peers, and not with ours: %s",
                update.history.step,
                "; ".join(f"{name} is {to}, not {ours}" for name, (ours, to) in overruled.items()),
            )
        self._was_outvoted = is_outvoted
