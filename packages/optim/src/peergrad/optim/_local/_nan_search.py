"""Searches the weights for NaN when a batch is not finite, since they may be the cause."""

import logging

from peergrad.optim._edits._watch import EditWatch
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._state._names import list_names

logger = logging.getLogger("peergrad.optim")

# A model that diverges again and again must end in an error, so its weights are put back only up to
# this many bad batches of one step.
MAX_RESTORED_BATCHES = 16


class NanSearch:
    """It searches ever less often within a step, since bad data may be the cause instead."""

    def __init__(self, watch: EditWatch, loop: InnerLoop) -> None:
        self._watch = watch
        self._loop = loop
        self._bad_batches = 0

    def note_global_step(self) -> None:
        self._bad_batches = 0

    def note_bad_batch(self) -> None:
        self._bad_batches += 1
        if self._bad_batches.bit_count() > 1:
            return
        self._watch.look_for_nan()
        if self._bad_batches <= MAX_RESTORED_BATCHES and (
            names := self._loop.restore_spoilt(self._watch.find_not_finite)
        ):
            text = "there are NaNs or infinities in %s, so we go back to the agreed values there"
            logger.warning(text, list_names(names))
