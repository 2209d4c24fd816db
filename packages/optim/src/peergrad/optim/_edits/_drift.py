"""Tells weights that rounding has set apart from the run's from those that have gone wrong.

An inner optimizer may round in another way on other hardware, as Muon does. Loading the others'
state would then help only until the next step. So a peer that has loaded it once does so again only
if its distance from them is a noticeable part of the way that they have come since.
"""

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from peergrad.optim._state._fingerprints import fingerprints
from peergrad.optim._state._sketch import SKETCH, project
from peergrad.optim._state._tree import as_real, digest_of_tree

logger = logging.getLogger("peergrad.optim")

# Two matrix kernels set Muon's weights apart by about a tenth of this.
TOLERANCE = 0.01


class WeightSummary(NamedTuple):
    """This stands for the trained weights in a comparison."""

    digest: bytes
    sketch: bytes
    """It is linear in them, so its distances are like theirs."""


def summarize_weights(weights: Iterable[torch.Tensor]) -> WeightSummary:
    """It takes one whole tensor at a time, where that is."""
    marks: list[bytes] = []
    sums = torch.zeros(SKETCH.size // 4, dtype=torch.float64, device="cpu")
    for weight in weights:
        marks += fingerprints({"": weight}).values()
        sums += project([as_real(weight.detach())]).cpu()
    return WeightSummary(digest_of_tree(marks), SKETCH.pack(*sums.float().tolist()))


class Drift:
    """This remembers where the run was when we last went to load its weights."""

    def __init__(self) -> None:
        self._origin: dict[bytes, tuple[float, ...]] = {}
        """It has their sketch from then, under the flags of the parameters that it is of."""
        self._has_said_so = False

    def needs_realigning(self, ours: bytes, theirs: bytes, trainable: bytes) -> bool:
        """Call it with the two sketches when our weights differ from most peers'."""
        if len(theirs) != SKETCH.size:
            return True
        here, there = SKETCH.unpack(ours), SKETCH.unpack(theirs)
        moved = math.dist(self._origin.get(trainable, there), there)
        if not math.dist(here, there) < TOLERANCE * moved < math.inf:
            self._origin = {trainable: there}
            return True
        if not self._has_said_so:
            self._has_said_so = True
            logger.warning(
                "our weights keep differing from most peers' by rounding; we load theirs again "
                "only if that reaches %g%% of the distance that they have moved",
                100 * TOLERANCE,
            )
        return False
