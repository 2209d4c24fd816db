"""Decides in each round whose weights are the run's, if some peer's have been edited.

Each member says how its weights differ from what the last step left. All see the same votes before
the exchange, so all find the same winner, and those who differ from it leave their samples out.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from peergrad.optim._state._fingerprints import abridge
from peergrad.optim._state._sketch import SKETCH, are_close
from peergrad.p2p import PeerId

# Rounding sets peers far less apart than this in the hundred steps between two comparisons.
TOLERANCE = 1e-3


class EditVote(NamedTuple):
    """This is what one member says of its weights. With no `tensors`, they have not been edited."""

    tensors: bytes = b""
    """It is a digest of the indices of the edited weights."""
    before: bytes = b""
    after: bytes = b""
    sketch: bytes = b""
    """It stands for the edited weights, unless they were too large to copy."""
    is_habit: bool = False
    """An earlier round has accepted an edit of one of them."""
    is_new: bool = False
    """The member has just loaded its state, so its loop may have had no turn to edit it."""
    counts: bool = True
    """A helper has no say, since it has no loop that could edit."""

    def agrees_with(self, other: "EditVote") -> bool:
        """Unlike hardware starts from other bits, so its results need only be close."""
        if self.tensors != other.tensors or self.after == other.after:
            return self.tensors == other.tensors
        if self.before == other.before:
            return False
        if not len(self.sketch) == len(other.sketch) == SKETCH.size:
            return True
        return are_close(SKETCH.unpack(self.sketch), SKETCH.unpack(other.sketch), TOLERANCE)

    def to_tree(self) -> Any:
        return None if self == UNEDITED else tuple(self)

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        """A malformed vote stands for no edit. Every member reads the same, so they still agree."""
        match tree:
            case [bytes(a), bytes(b), bytes(c), bytes(d), bool(e), bool(f), bool(g)]:
                return cls(a, b, c, d, e, f, g)
        return cls()


UNEDITED = EditVote()


def digest_of_indices(indices: Iterable[int]) -> bytes:
    """It is empty if they are."""
    parts = [index.to_bytes(8, signed=True) for index in sorted(indices)]
    return abridge(*parts) if parts else b""


def winning_edit(votes: Mapping[PeerId, EditVote], samples: Mapping[PeerId, float]) -> EditVote:
    """The most votes win, then the weights with no edit, and then the most samples.

    An edit needs some samples behind it, or the round would have nothing to commit it with.
    """
    edits = {peer: each for peer, each in sorted(votes.items()) if each.tensors and samples[peer]}
    is_habit = any(each.is_habit for each in edits.values())
    voters = [each for each in votes.values() if each.counts and not (is_habit and each.is_new)]

    def support(vote: EditVote) -> int:
        return sum(map(vote.agrees_with, voters))

    best = max(edits, key=lambda peer: (support(edits[peer]), samples[peer]), default=None)
    if best is None or support(UNEDITED) >= max(support(edits[best]), 1):
        return UNEDITED
    return edits[best]
