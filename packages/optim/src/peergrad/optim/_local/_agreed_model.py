"""The model as the last step left it, which this peer's own may have moved away from since."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import assign, gather
from peergrad.optim._state._tree import copy_to_cpu
from peergrad.optim._strategy._algorithm import Work
from peergrad.utils import UsageError, deferring_signals


class AgreedModel:
    def __init__(self, replica: Replica, work: Work) -> None:
        self._replica = replica
        self._work = work
        self.is_held = False
        """Whether we are inside `hold`."""

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Gives the model the agreed values for the block, and then its own again."""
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
        with suppress(UsageError):  # `step()` has named the buffer that cannot be shared.
            is_local = self._work.takes_local_steps
            if over_local_steps if is_local else self._replica.buffers.are_untouched():
                self._assign(self._agreed_values())

    def state_dict_of(self, model: torch.nn.Module) -> dict[str, Any]:
        """What `model.state_dict()` would hold inside `hold`, but valid outside it."""
        agreed = dict(zip(map(id, self._tensors()), self._agreed_values(), strict=True))
        state = model.state_dict()
        for name, tensor in model.state_dict(keep_vars=True).items():
            state[name] = agreed.get(id(tensor), state[name])
        return state

    def _tensors(self) -> list[torch.Tensor]:
        """Those of the model's that may differ from the agreed ones."""
        parameters = [self._replica.parameters[index] for index in self._work.anchors()]
        return [*parameters, *self._replica.buffers.live().values()]

    def _agreed_values(self) -> Iterator[torch.Tensor]:
        for index, anchor in self._work.anchors().items():
            yield anchor.to(self._replica.parameters[index].dtype)
        yield from self._replica.buffers.agreed.values()

    def _assign(self, values: Iterable[torch.Tensor]) -> None:
        for tensor, value in zip(self._tensors(), values, strict=True):
            assign(tensor, value)
