"""The blocking twin of `AsyncAverager`."""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Self, Unpack

import torch

from peergrad.averaging._averager import AsyncAverager
from peergrad.averaging._call import Call, CallOptions
from peergrad.averaging._result import RoundResult
from peergrad.dht import DHT
from peergrad.p2p import PeerId
from peergrad.utils import ClosedError, UsageError


class Averager:
    """An `AsyncAverager` on its node's thread, started, and callable from any other."""

    def __init__(
        self,
        dht: DHT,
        name: str,
        *,
        codec: str = "none",
        min_peers: int = 2,
        group_size: int | None = None,
    ) -> None:
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a DHT here, not {type(dht).__name__}")
        self._node = dht.node
        self._core = AsyncAverager(
            dht.core, name, codec=codec, min_peers=min_peers, group_size=group_size
        )
        self._close_core = self._node.adopt(self._core, owner=self)
        self._node_thread = self._node.run(_current_thread())

    @property
    def core(self) -> AsyncAverager:
        """The averager itself. Use it only in coroutines on the node's thread."""
        return self._core

    @property
    def peers(self) -> tuple[PeerId, ...]:
        return self._core.peers

    def average(
        self, tensors: Iterable[torch.Tensor], **options: Unpack[CallOptions]
    ) -> RoundResult:
        """See `AsyncAverager.average`. Ctrl-C leaves the tensors untouched, or wholly averaged."""
        if threading.current_thread() is self._node_thread:
            raise UsageError("on the node's own thread, await `averager.core.average` instead")
        future = self.submit(tensors, **options)
        try:
            return future.result()
        finally:
            if not future.cancel():
                concurrent.futures.wait([future])

    def submit(
        self, tensors: Iterable[torch.Tensor], **options: Unpack[CallOptions]
    ) -> Future[RoundResult]:
        """Starts `average`. If the future's `cancel()` returns True, the tensors stay untouched."""
        future: Future[RoundResult] = Future()
        self._node.submit(self._complete(Call.of(tensors, **options), future))
        return future

    def close(self) -> None:
        self._close_core()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _complete(self, call: Call, future: Future[RoundResult]) -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None

        def pass_on_cancellation(_: object) -> None:
            if future.cancelled() and not loop.is_closed():
                loop.call_soon_threadsafe(task.cancel)

        future.add_done_callback(pass_on_cancellation)
        # The future stays pending until the copy begins. Its own lock then settles whether
        # `cancel()` or the copy came first.
        claim = functools.cache(future.set_running_or_notify_cancel)
        try:
            future.set_result(await self._core._run(call, may_apply=claim))
        except asyncio.CancelledError:
            if claim():
                future.set_exception(ClosedError("the node was closed during the call"))
        except Exception as error:
            if claim():
                future.set_exception(error)


async def _current_thread() -> threading.Thread:
    return threading.current_thread()
