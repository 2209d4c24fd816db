"""Gives the model as the last step left it, which this peer's own may have moved away from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from peergrad.averaging import copy_across
from peergrad.optim._edits._watch import EditWatch
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._fingerprints import fingerprints
from peergrad.optim._state._names import is_extra_state, plain_naming
from peergrad.optim._state._portable import from_portable
from peergrad.optim._state._shards import assign, local_part
from peergrad.optim._state._tree import copy_to_cpu
from peergrad.utils import ThreadOwner, UsageError, deferring_signals


class AgreedModel:
    """This puts the agreed weights and buffers into the model, for a while or for good."""

    def __init__(
        self, replica: Replica, loop: InnerLoop, watch: EditWatch, owner: ThreadOwner
    ) -> None:
        self._replica = replica
        self._loop = loop
        self._watch = watch
        self._owner = owner
        self.is_held = False
        """It is True inside `hold` and `edit`."""
        self.is_editing = False
        self._own_buffers: dict[str, Any] = {}

    @contextmanager
    def hold(self, *, allow_edits: bool = False) -> Iterator[None]:
        """Gives the model the agreed values for the block, and then its own again.

        It raises if an edit has put them out of reach. With `allow_edits`, that edit just stays.
        """
        with self._owner.take_over("Optimizer"):
            if not (allow_edits or self.is_editing):
                self._watch.require_sealed(self._watch.seal)
            if self.is_held:
                yield
                return
            with self._holding(self._saved_anchors() | self._watch.seal.copies):
                yield

    @contextmanager
    def edit(self) -> Iterator[None]:
        """Gives the model the step just taken, and makes the block's changes part of that step."""
        try:
            with self._holding(self._anchors()):
                try:
                    self.is_editing = True
                    yield
                finally:
                    self.is_editing = False
                    self.accept_edits()
        finally:
            self._loop.follow_edits()

    def accept_edits(self) -> None:
        """Only inside `edit`, it takes in the changes so far."""
        self._loop.accept_edits()
        self._own_buffers |= self._replica.buffers.accept_edits()

    def keep(self, *, over_local_steps: bool) -> None:
        """Gives the model the agreed values for good, unless its own are worth more.

        Those are buffers that the script has loaded or recomputed, and by default local steps.
        """
        # `step()` has named a buffer that cannot be shared, or another thread is still in it.
        with suppress(UsageError), self._owner.take_over("Optimizer"):
            is_local = self._loop.takes_local_steps
            if over_local_steps if is_local else self._replica.buffers.are_untouched():
                self._assign(self._saved_anchors(), self._replica.buffers.agreed)

    def keep_final(self) -> None:
        """Gives up the work that the run's last round has not counted, buffers included."""
        self._loop.clear()
        self._assign({}, self._replica.buffers.agreed)

    def state_dict_of(self, model: torch.nn.Module) -> dict[str, Any]:
        """Returns what `model.state_dict()` would inside `hold`, but it stays valid outside."""
        self._watch.require_sealed(seal := self._watch.seal)
        agreed = self._saved_anchors() | seal.copies | self._replica.buffers.agreed
        state, plain, aliases = (
            model.state_dict(),
            plain_naming(model),
            self._replica.groups.aliases,
        )
        for key in state:
            if (name := aliases.get(plain(key), plain(key))) in agreed:
                state[key] = from_portable(agreed[name]) if is_extra_state(name) else agreed[name]
        return state

    @contextmanager
    def _holding(self, agreed: Mapping[str, torch.Tensor]) -> Iterator[None]:
        replica = self._replica
        # Just after a round, our own weights are the agreed ones, and need no copy.
        parts = {name: local_part(replica.weights[name].detach()) for name in agreed}
        ours, theirs = fingerprints(parts), fingerprints(agreed)
        same = {n: local_part(each) for n, each in agreed.items() if ours[n] == theirs[n]}
        own = same | copy_to_cpu({n: each for n, each in parts.items() if n not in same})
        self._own_buffers = replica.buffers.read()
        try:
            self.is_held = True
            self._assign(agreed, replica.buffers.agreed)
            yield
        finally:
            with deferring_signals():
                self.is_held, buffers, self._own_buffers = False, self._own_buffers, {}
                copy_across(
                    (local_part(replica.weights[n].detach()), each) for n, each in own.items()
                )
                replica.buffers.in_model.write(buffers)
                torch.clear_autocast_cache()

    def _anchors(self) -> dict[str, torch.Tensor]:
        names = list(self._replica.weights)
        return {names[index]: self._loop.agreed_weight(index) for index in self._loop.anchored()}

    def _saved_anchors(self) -> dict[str, torch.Tensor]:
        """Unlike `_anchors`, it moves rounded copies to the host, which is too slow for a step."""
        anchored = self._loop.anchored()
        weights = list(self._loop.state()["weights"].items()) if anchored else []
        return dict(weights[index] for index in anchored)

    def _assign(self, weights: Mapping[str, torch.Tensor], buffers: Mapping[str, Any]) -> None:
        for name, value in weights.items():
            assign(self._replica.weights[name], value)
        self._replica.buffers.in_model.write(buffers)
        torch.clear_autocast_cache()  # An autocast block around us keeps casts of the old values.
