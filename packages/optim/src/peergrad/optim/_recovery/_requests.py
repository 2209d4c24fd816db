"""Names what a peer may ask a donor for, over the run's state transfer."""

from enum import StrEnum

MAX_ROUNDS_PER_REQUEST = 16
# It is half of what a transfer can carry.
MAX_TENSORS_PER_REQUEST = 500_000


class Wanted(StrEnum):
    """A request is one of these values, or for rounds a list of it and a history."""

    DESCRIPTION = "description"
    SNAPSHOT = "snapshot"
    ROUNDS = "rounds"
