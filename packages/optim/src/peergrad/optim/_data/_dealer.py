"""Has an `Optimizer` ask for leases, and waits for more when they have run out."""

from dataclasses import replace

from peergrad.optim._api._optimizer import Optimizer, port_of, use_loader, wait_for_lease
from peergrad.optim._data._cutter import LeaseCutter
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.utils import UsageError

MAX_UNSTEPPED_BATCHES = 4096
_MUST_STEP = (
    "the loop over a SwarmDataLoader must call opt.step(), also for a batch that it passes over, "
    "or its samples never count; to look at the data or to evaluate, use a plain DataLoader"
)


class Dealer(LeaseCutter):
    """It cuts the lease of an `Optimizer`, and takes part in its rounds while that is empty."""

    def __init__(self, optimizer: Optimizer, terms: LeaseTerms) -> None:
        self.optimizer, self.port = optimizer, port_of(optimizer)
        ranks = self.port.ranks
        super().__init__(self.port.lease, terms, rank=ranks.index, ranks=ranks.count)
        self._unstepped = 0, 0
        """At this count of steps, we have taken back so many batches that no step had counted."""

    def begin(self) -> None:
        batch_size = self.terms.batch_size * self.ranks
        use_loader(self.optimizer, replace(self.terms, batch_size=batch_size))
        self._require_same_schedule()

    def wait(self) -> None:
        """Returns once there is more to draw, or the run has finished."""
        if self.port.has_dealt_batches:
            self._settle_unstepped_batches()
        if not self.lease.can_draw:
            wait_for_lease(self.optimizer)
            self._require_same_schedule()

    def take_back_unstepped_batches(self) -> None:
        self.lease.put_back(self.port.take_batches()[1])
        self.optimizer.zero_grad()

    def _settle_unstepped_batches(self) -> None:
        """A loop that accumulates gradients is waiting for batches, which it may never get."""
        port, (steps, batches) = self.port, self._unstepped
        self._unstepped = port.steps, port.batches + (batches if steps == port.steps else 0)
        is_accumulating = port.batches < port.most_batches_in_step
        # We cannot know what a scaler has multiplied the gradients by.
        if port.has_gradients and is_accumulating and not port.has_scaler:
            self.optimizer.step()
            self.optimizer.zero_grad()
        elif port.has_gradients or (port.is_sharded and is_accumulating):
            self.take_back_unstepped_batches()  # They come again, until the loop is due to step.
            if self._unstepped[1] > MAX_UNSTEPPED_BATCHES:
                raise UsageError(_MUST_STEP)
        elif port.batches == 1 and port.steps:  # The loop has passed over the batch.
            self.lease.drop(port.take_batches()[1])
        else:
            self.take_back_unstepped_batches()
            raise UsageError(_MUST_STEP)

    def _require_same_schedule(self) -> None:
        self.lease.require_same_schedule(but_for_epochs=self.optimizer.finished)
