"""`Averager` is the blocking twin of `AsyncAverager`."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Self, Unpack

import torch

from peergrad.averaging._averager._arguments import (
    CallArguments,
    CallOptions,
    SearchOptions,
    Tensors,
)
from peergrad.averaging._averager._averager import AsyncAverager
from peergrad.averaging._averager._config import AveragerOptions
from peergrad.averaging._averager._result import RoundResult
from peergrad.averaging._group._group import Group
from peergrad.averaging._membership._directory import FixedPeers
from peergrad.dht import DHT
from peergrad.p2p import Node, PeerId
from peergrad.utils import ClosedError, PeergradError, UsageError


class Averager:
    """Starts an `AsyncAverager` on its node's thread, and lets any other thread call it."""

    def __init__(
        self, dht: DHT | FixedPeers, name: str, **options: Unpack[AveragerOptions]
    ) -> None:
        if isinstance(dht, DHT):
            self._node, self._core = dht.node, AsyncAverager(dht.core, name, **options)
        elif isinstance(dht, FixedPeers) and isinstance(dht.node, Node):
            self._node, self._core = dht.node, AsyncAverager(dht, name, **options)
        else:
            raise UsageError(f"dht must be a DHT, or FixedPeers of a Node, not {dht!r:.80}")
        self._close_core = self._node.adopt(self._core, owner=self)
        self._node_thread = self._node.run(_current_thread())

    @property
    def core(self) -> AsyncAverager:
        """It is the averager itself. Use it only in coroutines on the node's thread."""
        return self._core

    @property
    def peers(self) -> tuple[PeerId, ...]:
        self._core.raise_if_unusable()
        return self._core.peers

    @property
    def listed_peers(self) -> tuple[PeerId, ...]:
        self._core.raise_if_unusable()
        return self._core.listed_peers

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        self._core.raise_if_unusable()
        return self._core.busy_peers

    @property
    def in_round(self) -> bool:
        self._core.raise_if_unusable()
        return self._core.in_round

    @property
    def round_in_doubt(self) -> str | None:
        """See `AsyncAverager.round_in_doubt`. It waits for the last call to wind down."""
        return self._node.run(self._read_round_in_doubt())

    def was_committed(self, round_id: str) -> bool:
        return self._node.run(self._core.was_committed(round_id))

    def average(self, tensors: Tensors, **options: Unpack[CallOptions]) -> RoundResult:
        """See `AsyncAverager.average`. Ctrl-C leaves the tensors untouched, or wholly averaged."""
        if threading.current_thread() is self._node_thread:
            raise UsageError("on the node's own thread, await `averager.core.average` instead")
        future: Future[RoundResult] = self._create_future()
        try:  # It begins before the call starts, so that no Ctrl-C can leave it running.
            self._start(future, tensors, options)
            return future.result()
        finally:
            if not future.cancel():
                future.exception()

    def submit(self, tensors: Tensors, **options: Unpack[CallOptions]) -> Future[RoundResult]:
        """Starts `average`. If the future's `cancel()` returns True, the tensors stay untouched."""
        future: Future[RoundResult] = self._create_future()
        self._start(future, tensors, options)
        return future

    def form_group(self, like: Iterable[torch.Tensor], **options: Unpack[SearchOptions]) -> Group:
        """See `AsyncAverager.form_group`."""
        return self._node.run(self._core.form_group(like, **options))

    def close(self) -> None:
        self._close_core()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _read_round_in_doubt(self) -> str | None:
        await self._core.wait_for_last_call()
        return self._core.round_in_doubt

    def _create_future(self) -> Future[RoundResult]:
        self._core.raise_if_unusable()
        return self._node.create_future()

    def _start(self, future: Future[RoundResult], tensors: Tensors, options: CallOptions) -> None:
        running = self._node.submit(self._complete(self._core.check_call(tensors, options), future))
        running.add_done_callback(functools.partial(self._end_if_pending, future))

    def _end_if_pending(self, future: Future[RoundResult], running: Future[None]) -> None:
        """The node may end before `_complete` has begun, or before it can finish."""
        if not future.done():
            error = None if running.cancelled() else running.exception()
            with contextlib.suppress(InvalidStateError):  # It has been cancelled meanwhile.
                future.set_exception(error or self._why_cut_short())

    def _why_cut_short(self) -> PeergradError:
        try:
            self._core.raise_if_unusable()
        except PeergradError as error:
            return error
        return ClosedError("the node was closed during the call")

    async def _complete(self, call: CallArguments, future: Future[RoundResult]) -> None:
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
            future.set_result(await self._core.run_checked(call, may_apply=claim))
        except asyncio.CancelledError:
            if claim():
                future.set_exception(self._why_cut_short())
        except BaseException as error:
            if claim():
                future.set_exception(error)


async def _current_thread() -> threading.Thread:
    return threading.current_thread()
