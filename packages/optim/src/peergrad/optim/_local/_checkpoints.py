"""Saves this rank's state as a checkpoint, and checks one that is to be loaded."""

from typing import Any

from peergrad.optim._checkpoint._format import from_checkpoint, to_checkpoint
from peergrad.optim._checkpoint._validate import require_fit
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Snapshot
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description
from peergrad.optim._state._state import outline, whole
from peergrad.optim._state._tree import copy_to_cpu
from peergrad.optim._strategy._algorithm import Algorithm
from peergrad.utils import MismatchError, UsageError


class LocalCheckpoints:
    """This changes nothing and takes no lock, so a hook or a signal handler may use it."""

    def __init__(
        self, replica: Replica, algorithm: Algorithm, loop: InnerLoop, source: StateSource
    ) -> None:
        self._replica = replica
        self._algorithm = algorithm
        self._loop = loop
        self._source = source
        self._shares_moments = not loop.takes_local_steps

    def save(self) -> dict[str, Any]:
        if self._source.is_changing:
            raise UsageError("the state is part of the way through a step; save it after step()")
        if self._source.is_torn:
            raise UsageError(
                "a step was cut short by an error, so the state is part of the way through it; "
                "save another peer's, or go on with step(), which loads theirs if there is one"
            )
        history, state = self._source.history, whole(self._loop.state())
        return to_checkpoint(history, state, shares_moments=self._shares_moments)

    def read(self, checkpoint: object) -> Snapshot:
        history, state, is_edited = from_checkpoint(checkpoint, shares_moments=self._shares_moments)
        ours = self._source.description
        ours.require_like(Description.of(state, ours.run), "the checkpoint")
        if is_edited:
            require_fit(state, outline(self._replica.state()))
        if not self._algorithm.fits(state["strategy"]):
            raise MismatchError("in the checkpoint, the strategy's state does not fit the model")
        self._replica.require_loadable(state)
        return Snapshot(history, copy_to_cpu(state))
