"""`ModuleServer` is the blocking twin of `AsyncModuleServer`."""

from collections.abc import Mapping
from typing import Any, Self, Unpack

import torch
from torch import nn

from peergrad.dht import DHT
from peergrad.remote._serving._options import ServerOptions
from peergrad.remote._serving._server import AsyncModuleServer
from peergrad.utils import UsageError


class ModuleServer:
    """Serves modules to the swarm, on one thread of its own, until it is closed.

    Args:
        modules: The modules by their names. Each runs on the device of its first weight.
        optimizer: Trains the modules whose weights it holds, with a step for each batch of backward
            passes. Any other module is frozen.
        batch_dim: Lets requests that wait be joined along this dimension of all their tensors. A
            dict gives it by name. Use it only for a module that treats each row by itself.
        max_batch_size: The most rows that requests are joined into, by default 512.
        max_bytes: The most that the requests in the queue may take together, by default 1 GiB.
        max_kept_bytes: The most to keep of forward passes, so that a backward pass need not repeat
            one. By default 1 GiB.
        max_grad_norm: Clips the gradient of each step to this norm.
        codecs: The codecs that callers may use, beside those that have names.
        checkpoint_dir: A folder to resume from. It is saved to every five minutes, and on closing.
    """

    def __init__(
        self,
        dht: DHT,
        modules: Mapping[str, nn.Module],
        *,
        optimizer: torch.optim.Optimizer | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a DHT, not {type(dht).__name__}")
        self._node = dht.node
        self._core = AsyncModuleServer(dht.core, modules, optimizer=optimizer, **options)
        # It has no owner, since a server that nobody refers to still has its callers.
        self._close_core = self._node.adopt(self._core)

    @property
    def steps(self) -> int:
        """The optimizer has taken so many steps, with those of a state that was loaded."""
        return self._core.steps

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy, on the CPU, of the trained modules and the optimizer between two steps.

        Its `"modules"` has each module's own `state_dict()`, by its name.
        """
        return self._node.run(self._core.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads what `state_dict` gave. One of other modules raises, and changes nothing."""
        self._node.run(self._core.load_state_dict(state))

    def wait_closed(self) -> None:
        """Blocks until another thread closes the server, or raises if a failure has closed it."""
        self._node.run(self._core.wait_closed())

    def close(self) -> None:
        """Withdraws the names, waits for the batch that is running, and saves the state."""
        self._close_core()
        self._core.raise_if_unsaved()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
