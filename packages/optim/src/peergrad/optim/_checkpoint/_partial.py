"""Defines what `state_dict()` gives a rank other than the first, if the state is sharded."""

import copy
from typing import Any, NoReturn

from peergrad.utils import UsageError

RANK_KEY = "partial_of_rank"


def why_partial(rank: object) -> str:
    return (
        f"this is the state_dict() of rank {rank!r:.20}, which lacks the sharded tensors; under "
        "FSDP2, all ranks must call state_dict(), and only the first rank's is a checkpoint"
    )


class PartialCheckpoint(dict[str, Any]):
    """It cannot be saved, since at a load it would be too late to save the right one."""

    def __reduce__(self) -> NoReturn:
        raise UsageError(why_partial(self.get(RANK_KEY)))

    def __copy__(self) -> "PartialCheckpoint":
        return PartialCheckpoint(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PartialCheckpoint":
        return PartialCheckpoint(copy.deepcopy(dict(self), memo))
