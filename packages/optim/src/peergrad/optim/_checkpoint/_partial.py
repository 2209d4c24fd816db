"""Defines what `state_dict()` gives a rank other than the first, if the state is sharded."""

import copy
import logging
from collections import OrderedDict
from typing import Any

logger = logging.getLogger("peergrad.optim")

RANK_KEY = "partial_of_rank"


def why_partial(rank: object) -> str:
    return (
        f"this is the state_dict() of rank {rank!r:.20}, which lacks the sharded tensors; under "
        "FSDP2, all ranks must call state_dict(), and only the first rank's is a checkpoint"
    )


class PartialCheckpoint(dict[str, Any]):
    """It warns as it is saved, since at a load it would be too late to save the right one."""

    def __reduce__(self) -> tuple[Any, ...]:
        logger.warning("%s, so do not write this one over that", why_partial(self.get(RANK_KEY)))
        return OrderedDict, (), None, None, iter(self.items())  # `weights_only` allows that class.

    def __copy__(self) -> "PartialCheckpoint":
        return PartialCheckpoint(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PartialCheckpoint":
        return PartialCheckpoint(copy.deepcopy(dict(self), memo))
