"""Saves this rank's state as a checkpoint, and checks one that is to be loaded."""

from typing import Any

from peergrad.optim._checkpoint._format import from_checkpoint, to_checkpoint
from peergrad.optim._checkpoint._validate import require_fit
from peergrad.optim._edits._watch import EditWatch
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Snapshot
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description
from peergrad.optim._state._state import outline, whole
from peergrad.optim._state._tree import copy_to_cpu
from peergrad.utils import MismatchError, UsageError


class LocalCheckpoints:
    """This changes nothing and takes no lock, so a hook or a signal handler may use it."""

    def __init__(
        self, replica: Replica, loop: InnerLoop, watch: EditWatch, source: StateSource
    ) -> None:
        self._replica = replica
        self._loop = loop
        self._watch = watch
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
        self._replica.require_portable()
        self._watch.require_sealed(seal := self._watch.seal)
        history, state, toggled = self._source.history, self._loop.state(), self._replica.toggled
        state["weights"] |= seal.copies
        if seal.open_edits:  # The round may yet reject them, so this must not pass for its step.
            history = history.branch(
                b"".join(seal.fingerprints[n] for n in sorted(seal.open_edits))
            )
        return to_checkpoint(history, whole(state), toggled, shares_moments=self._shares_moments)

    def read(self, checkpoint: Any) -> Snapshot:
        history, state, is_edited = from_checkpoint(checkpoint, shares_moments=self._shares_moments)
        ours = self._replica.state()
        if len(state["extra"]) < len(ours["extra"]) and checkpoint["peergrad_format"] < 5:
            state["extra"] = {n: state["extra"].get(n, each) for n, each in ours["extra"].items()}
        run = self._source.description.run
        self._source.require_like(Description.of(state, run), "the checkpoint")
        if is_edited:
            require_fit(state, outline(ours))
        if not self._source.can_load_strategy(state):
            raise MismatchError("in the checkpoint, the strategy's state does not fit the model")
        self._replica.require_loadable(state)
        toggled = checkpoint["requires_grad"] if checkpoint["peergrad_format"] >= 5 else {}
        return Snapshot(history=history, state=copy_to_cpu(state), toggled=toggled)
