"""One rank's part in training: its batches, and the steps that it applies. It knows no network."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from peergrad.averaging import RoundResult, keeping_subnormals
from peergrad.optim._checkpoint._format import from_checkpoint, to_checkpoint
from peergrad.optim._checkpoint._validate import require_fit
from peergrad.optim._local._agreed_model import AgreedModel
from peergrad.optim._local._duplicates import Fingerprinter
from peergrad.optim._local._idle_batches import Fault, IdleBatches
from peergrad.optim._local._round_metadata import RoundMetadata, majority
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Contribution, Round, Snapshot, Update
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._state import State, digest_of, outline, whole
from peergrad.optim._state._tree import copy_to_cpu, digest_of_tree
from peergrad.optim._strategy._algorithm import Agenda, Outcome
from peergrad.optim._strategy._trigger import Counts, Timing, Trigger
from peergrad.utils import MismatchError, UsageError, deferring_signals

logger = logging.getLogger("peergrad.optim")

# Peers compare their weights this often. Realigning then adds little to the rounds' traffic.
STEPS_A_COMPARISON = 100


@dataclass(frozen=True)
class Batch:
    """What is behind the gradients that the parameters hold."""

    samples: int
    scale: float = 1.0
    has_overflowed: bool = False


class LocalState:
    def __init__(self, replica: Replica, config: RunConfig, ranks: Ranks, random: Random) -> None:
        self.replica = replica
        self.config = config
        self._ranks = ranks
        self._random = random
        self._work = config.strategy._start(replica, ranks, config.max_grad_norm)
        self.agreed_model = AgreedModel(replica, self._work)
        self._is_changing = self._was_outvoted = False
        self.idle_batches = IdleBatches()
        self._fingerprinter = Fingerprinter()
        self._fingerprint: Any = None
        state = self._state()
        history = History(digest=digest_of(state)).branch(str(config).encode() + replica.trainable)
        self.source = StateSource(replica, self._work, Description.of(state, str(config)), history)
        self.last_round: RoundResult | None = None
        self._expected: History | None = None
        self._trained_a_step_ago = replica.trainable

    @property
    def history(self) -> History:
        return self.source.history

    @property
    def counts(self) -> Counts:
        return self._work.counts

    @property
    def trigger(self) -> Trigger:
        return self._work.trigger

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
        self._fingerprinter.add(gradients.values(), batch.scale, index=self.counts.batches)
        with deferring_signals(), self._moving():
            is_finite = self._work.add_batch(gradients, samples, batch.scale)
        self._note_batches([] if is_finite is None else [is_finite])
        return 0 if is_finite is False else samples

    def check_batches(self) -> None:
        """Waits for the device, and takes the batches that were not finite out of `counts`."""
        with deferring_signals():
            self._note_batches(self._work.check_batches())

    def drop_batches(self) -> None:
        with self._moving():
            self._work.clear()

    def contribute(self) -> Contribution:
        """Hands the batches so far over to a round. Later ones count toward the next."""
        self.replica.require_same_parameters()
        self.replica.outside_parameters.require_unchanged(self._ranks)
        samples, trainable = self.counts.samples, self.replica.trainable
        buffers, changed = self.replica.buffers.take(overlaps=self.config.overlap)
        self._fingerprint = self._fingerprinter.take(samples=samples)
        with self._moving():
            cargo = self._work.take(self._agenda(trainable))
        return Contribution(
            cargo,
            samples=samples,
            trainable=trainable,
            buffers=buffers,
            changed_buffers=changed,
        )

    def abstain(self) -> Contribution:
        """For an overlapped round that the others have called from a step before ours."""
        trainable = self._trained_a_step_ago
        return Contribution(
            self._work.blank(self._agenda(trainable)),
            samples=0,
            trainable=trainable,
            buffers=copy_to_cpu(list(self.replica.buffers.agreed.values())),
            changed_buffers=[],
        )

    def add_metadata(self, contribution: Contribution, timing: Timing) -> None:
        """Completes a contribution. Call it after any pending step has been applied."""
        note = contribution.metadata.note
        contribution.metadata = self.metadata(note, contribution.trainable, timing)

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
            self.source.history = update.history

    def checkpoint(self) -> dict[str, Any]:
        if self._is_changing:
            raise UsageError("the state is part of the way through a step; save it after step()")
        if self.source.is_torn:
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
        theirs = Description.of(state, self.source.description.strategy)
        self.source.description.require_like(theirs, "the checkpoint")
        if is_edited:
            require_fit(state, outline(self.replica.state()))
        if not self._work.fits(state):
            raise MismatchError("in the checkpoint, the strategy's state does not fit the model")
        self.replica.require_loadable(state)
        return Snapshot(history, copy_to_cpu(state))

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
        return self.source.lock if self.takes_local_steps else nullcontext()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with deferring_signals(), self.source.lock:
            try:
                self._is_changing = True
                yield
            except BaseException:
                # Whatever we hold now must not pass for the others' state.
                self.source.history = self.history.branch(self._random.randbytes(16))
                self.source.is_torn = True
                raise
            finally:
                self._is_changing = False
            self.source.is_torn = False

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
