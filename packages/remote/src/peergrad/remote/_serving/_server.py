"""Builds a server from its parts, and starts and stops them in order."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar, Unpack

import torch
from torch import nn

from peergrad.averaging import Fence
from peergrad.dht import AsyncDHT
from peergrad.p2p import BrokenStreamError
from peergrad.remote._directory._announcer import Announcer
from peergrad.remote._execution._device_thread import DeviceThread
from peergrad.remote._execution._served_module import ServedModule
from peergrad.remote._execution._trainer import Trainer
from peergrad.remote._protocol._exchange import Inbound, ServerId, answer_stream, own_servers
from peergrad.remote._serving._kept_passes import KEEP_SECONDS
from peergrad.remote._serving._options import (
    ServerOptions,
    ServerSettings,
    require_modules,
    require_optimizer,
)
from peergrad.remote._serving._responder import Responder
from peergrad.remote._serving._state import ServerState, StateFolder
from peergrad.utils import (
    AsyncResource,
    ClosedError,
    InternalError,
    Offload,
    UsageError,
    outlast_cancellation,
)

T = TypeVar("T")

logger = logging.getLogger("peergrad.remote")

SAVE_SECONDS = 300.0


class AsyncModuleServer(AsyncResource):
    """Runs a `ModuleServer` on the running event loop, with its modules on another thread."""

    def __init__(
        self,
        dht: AsyncDHT,
        modules: Mapping[str, nn.Module],
        *,
        optimizer: torch.optim.Optimizer | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        if not isinstance(dht, AsyncDHT):
            raise UsageError(f"dht must be an AsyncDHT here, not {type(dht).__name__}")
        super().__init__(parent=dht)
        modules = require_modules(modules)
        self._dht, self._runtime = dht, dht.node.runtime
        self._settings = settings = ServerSettings.of(
            options, modules, trains=optimizer is not None
        )
        self._trainer = None
        if optimizer is not None:
            self._trainer = Trainer(require_optimizer(optimizer), settings.max_grad_norm)
        self._modules = {
            name: ServedModule(name, module, settings.batch_dims.get(name), self._trainer)
            for name, module in modules.items()
        }
        trained = {name: modules[name] for name, each in self._modules.items() if each.is_trained}
        if self._trainer and not trained:
            raise UsageError("the optimizer holds no weight of these modules that needs a gradient")
        self._state = ServerState(trained, self._trainer) if self._trainer else None
        self._folder = StateFolder(settings.checkpoint_dir) if settings.checkpoint_dir else None
        self._saved_revision: int | None = None
        """It is None until the folder has been opened."""
        self._fence = Fence(weight for each in modules.values() for weight in each.parameters())
        self._id = ServerId(dht.peer_id, self._runtime.random.getrandbits(63))
        self._thread: DeviceThread | None = None
        self._saving_error: UsageError | None = None

    @property
    def steps(self) -> int:
        return self._trainer.steps if self._trainer else 0

    async def state_dict(self) -> dict[str, Any]:
        return await self._call(self._on_device(self._require_state().snapshot))

    async def load_state_dict(self, state: dict[str, Any]) -> None:
        await self._call(self._on_device(partial(self._require_state().load, state)))

    async def answer(self, inbound: Inbound) -> None:
        """Answers a caller on this very node."""
        try:
            await self._call(self._responder.answer(inbound))
        except (ClosedError, InternalError) as error:
            raise BrokenStreamError(str(error)) from None

    def raise_if_unsaved(self) -> None:
        """Raises once if closing could not save the state. Any thread may call it."""
        error, self._saving_error = self._saving_error, None
        if error is not None:
            raise error

    async def _open(self) -> None:
        self._offload: Offload = self._runtime.offload
        if self._offload is asyncio.to_thread:  # Otherwise the threads are simulated.
            self._offload = self._thread = DeviceThread()
        self._responder = responder = Responder(
            self._modules, self._settings, self._offload, self._runtime.clock
        )
        self._announcer = announcer = Announcer(
            self._dht,
            self._id,
            lambda: {name: each.weights for name, each in self._modules.items()},
            lambda: responder.executor.load,
        )
        await self._on_device(self._prepare)
        self._tasks.spawn_vital(responder.executor.run())
        self._tasks.spawn_vital(self._keep_trimming())
        if self._folder:
            self._tasks.spawn_vital(self._keep_saving())
        self._dht.node.add_handler(self._id.protocol, partial(answer_stream, responder))
        own_servers[self._id] = self
        self._tasks.spawn_vital(announcer.follow_addresses())
        await announcer.announce()
        self._tasks.spawn_vital(announcer.keep_announcing())

    async def _close(self) -> None:
        own_servers.pop(self._id, None)
        await self._dht.node.remove_handler(self._id.protocol)
        self._responder.kept.clear()
        try:
            # Saving also waits for the batch that is running, after which the modules are idle.
            await asyncio.gather(
                self._announcer.withdraw(), self._on_device(self._save_and_release)
            )
        finally:
            if self._thread is not None:
                self._thread.stop()

    async def _on_device(self, function: Callable[[], T]) -> T:
        return await self._offload(function)

    def _prepare(self) -> None:
        self._fence.wait()
        if self._trainer:
            self._trainer.optimizer.zero_grad(set_to_none=True)
        if self._folder and self._state:
            self._folder.open(self._state)
            self._saved_revision = self._state.revision
        for each in self._modules.values():
            each.look()

    def _has_unsaved_steps(self) -> bool:
        if self._trainer is None or not self._trainer.is_intact:
            return False
        return self._saved_revision not in (None, self._trainer.revision)

    def _save_and_release(self) -> None:
        if self._folder and self._state:
            with contextlib.closing(self._folder):
                try:
                    if self._has_unsaved_steps():
                        self._folder.save(self._state.view())
                except UsageError as error:
                    logger.warning("the server's state was not saved: %s", error)
                    self._saving_error = error

    async def _keep_saving(self) -> NoReturn:
        assert self._folder is not None
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            if self._has_unsaved_steps():
                revision = self._require_state().revision  # The snapshot is at least as new.
                state = await self.state_dict()
                try:
                    save = partial(self._folder.save, state)
                    await outlast_cancellation(self._runtime.offload(save))
                    self._saved_revision = revision
                except UsageError as error:
                    logger.warning("the server's state was not saved: %s", error)
                del state, save

    async def _keep_trimming(self) -> NoReturn:
        while True:
            await asyncio.sleep(KEEP_SECONDS / 2)
            self._responder.kept.trim()

    def _require_state(self) -> ServerState:
        if self._state is None:
            raise UsageError("the server has no optimizer, so its modules have no state to save")
        return self._state
