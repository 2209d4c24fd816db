"""Saves this rank's state as a checkpoint, and checks and takes in one that is to be loaded."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import Any

from peergrad.optim._checkpoint._base import FrozenBase
from peergrad.optim._checkpoint._borrowing import borrow, own
from peergrad.optim._checkpoint._digests import digests
from peergrad.optim._checkpoint._format import from_checkpoint, to_checkpoint, to_partial
from peergrad.optim._checkpoint._left_out import lacking, without_base
from peergrad.optim._checkpoint._validate import require_fit
from peergrad.optim._edits._watch import EditWatch, Seal
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Snapshot
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._shards import copy_to_first
from peergrad.optim._state._state import State, outline, whole, without_shards
from peergrad.utils import MismatchError, UsageError, require_flag


class LocalCheckpoints:
    """Saving changes nothing and takes no lock, so a hook or a signal handler may do it."""

    def __init__(
        self, replica: Replica, loop: InnerLoop, watch: EditWatch, source: StateSource, ranks: Ranks
    ) -> None:
        self._replica = replica
        self._loop = loop
        self._watch = watch
        self._source = source
        self._ranks = ranks
        self._shares_moments = not loop.takes_local_steps
        self._base = FrozenBase(replica, watch.seal.fingerprints)
        self.saves_frozen = not self._base.is_left_out_by_default
        """This holds for a call that does not say."""

    def save(self, save_frozen: bool | None) -> dict[str, Any]:
        history, state = self._state(save_frozen, self._watch.require_sealed)
        toggled = self._replica.toggled
        if self._replica.is_sharded and not self._ranks.is_first:
            return to_partial(history, without_shards(state), toggled, rank=self._ranks.index)
        return to_checkpoint(history, whole(state), toggled, shares_moments=self._shares_moments)

    def capture(self) -> Callable[[], dict[str, Any]]:
        """Copies the state to the host, and returns what makes a checkpoint of that on any thread.

        For a sharded model, the first rank has the others call it too.
        """
        require_sealed: Callable[[Seal], None] = self._watch.require_sealed
        if self._replica.is_sharded:
            self._source.tell_ranks("capture")
            require_sealed = self._watch.require_sealed_on_all_ranks
        history, state = self._state(None, require_sealed)
        copy, toggled = copy_to_first(outline(state)), self._replica.toggled
        return partial(to_checkpoint, history, copy, toggled, shares_moments=self._shares_moments)

    def read(self, checkpoint: Any) -> Snapshot:
        """The snapshot borrows its tensors. Meanwhile the other ranks must call `follow_read`."""
        history, state, is_edited = from_checkpoint(checkpoint, shares_moments=self._shares_moments)
        replica, ours = self._replica, self._replica.state()
        if len(state["extra"]) < len(ours["extra"]) and checkpoint["peergrad_format"] < 5:
            state["extra"] = {n: state["extra"].get(n, each) for n, each in ours["extra"].items()}
        theirs = Description.of(state, self._source.description.run)
        self._source.require_like(theirs, "the checkpoint")
        if is_edited:
            require_fit(state, outline(ours))
        if not self._source.can_load_strategy(state):
            raise MismatchError("in the checkpoint, the strategy's state does not fit the model")
        replica.require_loadable(state)
        weights = replica.groups.weights(replica.groups_like(theirs))
        names = list(weights)
        base = {names[index]: digest for index, digest in lacking(checkpoint).items()}
        self._require_base(self._ranks.broadcast(base))
        toggled = checkpoint["requires_grad"] if checkpoint["peergrad_format"] >= 5 else {}
        return Snapshot(history=history, state=borrow(state, weights), toggled=toggled)

    def follow_read(self) -> None:
        self._require_base(self._ranks.broadcast(None))

    def take_in(self, state: State) -> State:
        """Returns the state of `read` in the form that a load takes over.

        Our own moments go first to make room, so call it only as part of that load.
        """
        self._replica.drop_moments()
        self._loop.strategy.drop_state()
        return own(state, self._replica, places_strategy=self._loop.strategy.manages_memory)

    def _state(
        self, save_frozen: bool | None, require_sealed: Callable[[Seal], None]
    ) -> tuple[History, State]:
        if save_frozen is None:
            save_frozen = self.saves_frozen
        require_flag("save_frozen", save_frozen)
        if self._source.is_changing:
            raise UsageError("the state is part of the way through a step; save it after step()")
        if self._source.is_torn:
            raise UsageError(
                "a step was cut short by an error, so the state is part of the way through it; "
                "save another peer's, or go on with step(), which loads theirs if there is one"
            )
        self._replica.require_portable()
        require_sealed(seal := self._watch.seal)
        history, state = self._source.history, self._loop.state()
        state["weights"] |= seal.copies
        if seal.open_edits:  # The round may yet reject them, so this must not pass for its step.
            history = history.branch(
                b"".join(seal.fingerprints[n] for n in sorted(seal.open_edits))
            )
        base = {} if save_frozen else self._base.digests(seal.fingerprints)
        return history, without_base(state, base)

    def _require_base(self, wanted: Mapping[str, str]) -> None:
        """Raises on all ranks unless the agreed weights of these names have these digests."""
        if not wanted:
            return
        if buffers := wanted.keys() & self._replica.buffers.agreed.keys():
            raise MismatchError(f"{min(buffers)} is a buffer, and in the checkpoint a parameter")
        weights, names = dict(self._replica.weights), list(self._replica.weights)
        anchored = (index for index in self._loop.anchored() if names[index] in wanted)
        weights |= {names[index]: self._loop.agreed_weight(index) for index in anchored}
        found = digests({name: weights[name] for name in wanted}, {})
        misses = self._ranks.add_up([found[name] != each for name, each in wanted.items()])
        if odd := dict(compress(wanted.items(), misses)):
            raise self._base.refusal(odd)
        self._base.keep_only(wanted)
