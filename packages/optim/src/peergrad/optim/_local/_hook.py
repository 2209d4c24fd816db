"""Runs the user's `on_step`, and notices a peer that lacks one which the run needs."""

import logging
from collections.abc import Callable

import torch

from peergrad.averaging import RoundResult
from peergrad.optim._local._agreed_model import AgreedModel
from peergrad.optim._local._round_metadata import RoundMetadata
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._fingerprints import fingerprints
from peergrad.utils import MismatchError

logger = logging.getLogger("peergrad.optim")


class StepHook:
    """One that only logs may differ between peers. One that changes the weights may not."""

    def __init__(
        self, function: Callable[[], object] | None, replica: Replica, agreed_model: AgreedModel
    ) -> None:
        self.is_given = function is not None
        self.edits_weights = False
        """It has been seen to, in a slice of them."""
        self._function = function
        self._replica = replica
        self._agreed_model = agreed_model
        self._has_warned = False

    def run(self, step: int) -> None:
        assert self._function is not None
        with self._agreed_model.edit(), torch.no_grad():
            before = self._slices(step)
            self._function()
            self.edits_weights |= self._slices(step) != before
        self._replica.layout.require_same()

    def require_unless_needless(self, result: RoundResult) -> None:
        """Raises if we have none, and most of a round's contributors edit the weights in theirs."""
        if self.is_given:
            return
        count = sum(RoundMetadata.of(result, peer).hook_edits for peer in result.weights)
        text = "other peers change the weights in `on_step`, and this one has none; give it theirs"
        if 2 * count > len(result.weights):
            raise MismatchError(text)
        if count and not self._has_warned:  # A newcomer's mistake must not stop the run.
            self._has_warned = True
            logger.warning("%s, or take theirs away", text)

    def _slices(self, step: int) -> dict[str, bytes]:
        if self.edits_weights:
            return {}
        weights, buffers = self._replica.weights.items(), self._replica.buffers.agreed
        return fingerprints({n: each for n, each in weights if n not in buffers}, turn=step)
