"""This package's own loaders and adapters use an `Optimizer` through its port. Users do not."""

from peergrad.optim._api._rank import FirstRank, OtherRank
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._lease import LeaseTerms, LocalLease
from peergrad.optim._local._agreed_model import AgreedModel
from peergrad.optim._local._local_state import LocalState
from peergrad.optim._local._quota import Quota
from peergrad.optim._replica._ranks import Ranks
from peergrad.utils import MismatchError


class OptimizerPort:
    """It does not refer to its `Optimizer`, which must close when the user drops it."""

    def __init__(self, local: LocalState, rank: FirstRank | OtherRank, ranks: Ranks) -> None:
        self._local = local
        self._rank = rank
        self.ranks = ranks
        self.agreed_model: AgreedModel = local.agreed_model
        self.lease: LocalLease = local.lease
        self.loop: object = None
        """It stands for the one loop over a `SwarmDataLoader` that may draw from the lease."""
        self.batches = 0
        """Loaders have given so many since the last `step()`."""
        self.steps = self.most_batches_in_step = 0
        self.has_scaler = False
        self._samples, self._positions = 0, NOTHING

    @property
    def quota(self) -> Quota:
        return self._rank.quota

    @property
    def scheduler_steps(self) -> int:
        return self._local.scheduler_steps

    @property
    def total_steps(self) -> int | None:
        return self._local.config.total_steps or self._local.ledger.total_steps

    @property
    def has_dealt_batches(self) -> bool:
        """The swarm's loader has yielded some since the last `step()`."""
        return bool(self._positions)

    @property
    def has_gradients(self) -> bool:
        """FSDP2 keeps gradients out of sight while they accumulate, so there it may be wrong."""
        return any(each.grad is not None for each in self._local.replica.parameters)

    @property
    def is_sharded(self) -> bool:
        return self._local.replica.is_sharded

    def add_batch(self, samples: int, positions: Intervals = NOTHING) -> None:
        """The next `step()` counts these samples of this rank, and these positions of all."""
        self.batches += 1
        self._samples += samples
        self._positions |= positions

    def take_batches(self) -> tuple[int, Intervals]:
        taken, self._samples, self._positions = (self._samples, self._positions), 0, NOTHING
        self.batches = 0
        return taken

    def note_step(self, *, has_scaler: bool) -> None:
        """Call it before the step takes its batches."""
        self.steps, self.has_scaler = self.steps + 1, has_scaler
        self.most_batches_in_step = max(self.most_batches_in_step, self.batches)

    def use_loader(self, terms: LeaseTerms) -> None:
        """Ranks whose loaders differ would draw different positions, and nobody would notice."""
        if len(set(self.ranks.collect("their loaders", repr(terms).encode()))) > 1:
            raise MismatchError("the ranks differ in the dataset or the options of their loaders")
        self._rank.use_loader(terms)

    def wait_for_lease(self) -> None:
        self._rank.wait_for_lease()
