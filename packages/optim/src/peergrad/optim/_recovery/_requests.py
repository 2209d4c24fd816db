"""Names what a peer may ask a donor for, over the run's state transfer."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import numpy as np

from peergrad.optim._state._fingerprints import abridge

MAX_ROUNDS_PER_REQUEST = 16
# It is half of what a transfer can carry.
MAX_TENSORS_PER_REQUEST = 500_000


class Wanted(StrEnum):
    """A request is one of these values, or a list of it and what is said here."""

    DESCRIPTION = "description"
    SNAPSHOT = "snapshot"
    """Those who replay no rounds add the step that they want."""
    ROUNDS = "rounds"
    """It goes with the history that they follow."""
    FROZEN = "frozen"
    """It goes with a mask of the weights, and a digest of the fingerprints that they must have."""


def request_for_frozen(marks: Mapping[int, bytes]) -> list[Any]:
    """`marks` has a short fingerprint for the index of each weight, in their order."""
    mask = np.zeros(max(marks) + 1, dtype=bool)
    mask[list(marks)] = True
    return [Wanted.FROZEN.value, np.packbits(mask).tobytes(), abridge(*marks.values())]


def indices_in(mask: bytes) -> list[int]:
    return [int(each) for each in np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8)))]
