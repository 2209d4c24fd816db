"""Gives the model as the last step left it, which this peer's own may have moved away from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import assign, gather
from peergrad.optim._state._tree import copy_to_cpu
from peergrad.utils import ThreadOwner, UsageError, deferring_signals


class AgreedModel:
    """This puts the agreed weights and buffers into the model, for a while or for good."""

    def __init__(self, replica: Replica, loop: InnerLoop, owner: ThreadOwner) -> None:
        self._replica = replica
        self._loop = loop
        self._owner = owner
        self.is_held = False
        """It is True inside `hold`."""

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Gives the model the agreed values for the block, and then its own again."""
        with self._owner.take_over("Optimizer"):
            if self.is_held:
                yield
                return
            own = [copy_to_cpu(gather(tensor)) for tensor in self._tensors()]
            try:
                self.is_held = True
                self._assign(self._agreed_values())
                yield
            finally:
                with deferring_signals():
                    self.is_held = False
                    self._assign(own)

    def keep(self, *, over_local_steps: bool) -> None:
        """Gives the model the agreed values for good, unless its own are worth more.

        Those are buffers that the script has loaded or recomputed, and by default local steps.
        """
        # `step()` has named a buffer that cannot be shared, or another thread is still in it.
        with suppress(UsageError), self._owner.take_over("Optimizer"):
            is_local = self._loop.takes_local_steps
            if over_local_steps if is_local else self._replica.buffers.are_untouched():
                self._assign(self._agreed_values())

    def state_dict_of(self, model: torch.nn.Module) -> dict[str, Any]:
        """Returns what `model.state_dict()` would inside `hold`, but it stays valid outside."""
        agreed = dict(zip(map(id, self._tensors()), self._agreed_values(), strict=True))
        state = model.state_dict()
        for name, tensor in model.state_dict(keep_vars=True).items():
            state[name] = agreed.get(id(tensor), state[name])
        return state

    def _tensors(self) -> list[torch.Tensor]:
        """Returns the model's tensors that may differ from the agreed ones."""
        parameters = [self._replica.parameters[index] for index in self._loop.anchors()]
        return [*parameters, *self._replica.buffers.live().values()]

    def _agreed_values(self) -> Iterator[torch.Tensor]:
        for index, anchor in self._loop.anchors().items():
            yield anchor.to(self._replica.parameters[index].dtype)
        yield from self._replica.buffers.agreed.values()

    def _assign(self, values: Iterable[torch.Tensor]) -> None:
        for tensor, value in zip(self._tensors(), values, strict=True):
            assign(tensor, value)
