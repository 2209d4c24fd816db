"""Defines one rank's part of the next round, which its data loader follows."""

from dataclasses import dataclass
from typing import Self

from peergrad.optim._runner._rounds import Trigger
from peergrad.optim.strategy import BatchTrigger
from peergrad.utils.goodput import Context


@dataclass(frozen=True, kw_only=True)
class Quota:
    """A quota says how much one rank should compute for the next round."""

    owner: bytes
    """It names the peer and the rank."""
    samples: float | None
    """It is None if the trigger does not depend on the size of batches."""
    micro_batches: int
    """The samples must come in at least this many batches."""
    is_adaptive: bool = False
    """The strategy chooses the batch size of the swarm."""

    def batch_size(self, *, smallest: int, largest: int) -> int:
        """Returns the size that splits the quota into equal batches."""
        if self.samples is None:
            return largest
        pieces = self.micro_batches
        split = Context.split(self.samples, smallest=smallest, largest=largest, pieces=pieces)
        return split.micro_batch_size

    @classmethod
    def of(cls, trigger: Trigger, owner: bytes, part: float) -> Self:
        """Returns the quota of a rank that computes this `part` of all the swarm's samples."""
        if isinstance(trigger, BatchTrigger):
            return cls(owner=owner, samples=None, micro_batches=1)
        return cls(
            owner=owner,
            samples=trigger.samples * part,
            micro_batches=trigger.micro_batches,
            is_adaptive=any(each is not None for each in trigger.estimates),
        )
