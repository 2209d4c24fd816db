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
        self.steps_without_scaler: bool | None = None
        """It is None before the first `step()`."""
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

    def add_batch(self, samples: int, positions: Intervals = NOTHING) -> None:
        """The next `step()` counts these samples of this rank, and these positions of all."""
        self._samples += samples
        self._positions |= positions

    def take_batches(self) -> tuple[int, Intervals]:
        taken, self._samples, self._positions = (self._samples, self._positions), 0, NOTHING
        return taken

    def use_loader(self, terms: LeaseTerms) -> None:
        """Ranks whose loaders differ would draw different positions, and nobody would notice."""
        if len(set(self.ranks.collect("their loaders", repr(terms).encode()))) > 1:
            raise MismatchError("the ranks differ in the dataset or the options of their loaders")
        self._rank.use_loader(terms)

    def wait_for_lease(self) -> None:
        self._rank.wait_for_lease()
