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
    """Serves modules in the background until it is closed. See `AsyncModuleServer`."""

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
        """See `AsyncModuleServer.steps`."""
        return self._core.steps

    def state_dict(self) -> dict[str, Any]:
        """See `AsyncModuleServer.state_dict`."""
        return self._node.run(self._core.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `AsyncModuleServer.load_state_dict`."""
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
