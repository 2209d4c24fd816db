"""`StateTransfer` is the blocking twin of `AsyncStateTransfer`."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeAlias

import torch

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._tensors._packed_state import DEFAULT_MAX_STATE_BYTES
from peergrad.averaging._transfer._download import OnOutline, OnProgress
from peergrad.averaging._transfer._limits import TransferLimits
from peergrad.averaging._transfer._service import AsyncStateTransfer
from peergrad.averaging._transfer._states import DownloadedState, SharedState
from peergrad.dht import DHT
from peergrad.p2p import Node, PeerId
from peergrad.utils import ProcessOwner, UsageError, require_plain_function

BlockingProvide: TypeAlias = Callable[[Any], SharedState | None]


class StateTransfer:
    """Starts an `AsyncStateTransfer` on its node's thread, and lets any other thread call it.

    `provide` is a plain function. It runs on other threads, for several downloaders at once.
    """

    def __init__(
        self,
        dht: DHT | Node,
        name: str,
        *,
        provide: BlockingProvide | None = None,
        codec: str | CodecChoice = "none",
        limits: TransferLimits | None = None,
    ) -> None:
        if not isinstance(dht, DHT | Node):
            raise UsageError(f"dht must be a DHT or a Node, not {type(dht).__name__}")
        require_plain_function("provide", provide, allow_none=True)
        self._node = dht.node if isinstance(dht, DHT) else dht
        self._process = ProcessOwner()
        limits = limits or TransferLimits()
        # It has its own threads, since calls that wait for a lock could take all of the node's.
        self._threads = ThreadPoolExecutor(
            limits.max_uploads, thread_name_prefix="peergrad-provide"
        )
        off_loop = None if provide is None else partial(_call_on, self._threads, provide)
        self._core = AsyncStateTransfer(
            dht.core, name, provide=off_loop, codec=codec, limits=limits
        )
        self._close_core = self._node.adopt(self._core, owner=self)

    @property
    def core(self) -> AsyncStateTransfer:
        """It is the transfer itself. Use it only in coroutines on the node's thread."""
        return self._core

    def download(
        self,
        donors: Iterable[PeerId],
        *,
        request: Any = None,
        reuse: Sequence[torch.Tensor | None] = (),
        on_outline: OnOutline | None = None,
        on_progress: OnProgress | None = None,
        background: bool = False,
        max_bytes: int = DEFAULT_MAX_STATE_BYTES,
        timeout: float | None = None,
    ) -> DownloadedState:
        """See `AsyncStateTransfer.download`. The callbacks run on the node's thread."""
        return self._node.run(
            self._core.download(
                donors,
                request=request,
                reuse=reuse,
                on_outline=on_outline,
                on_progress=on_progress,
                background=background,
                max_bytes=max_bytes,
                timeout=timeout,
            )
        )

    def close(self) -> None:
        """A call of `provide` that has begun is not waited for."""
        if self._process.is_current():
            self._close_core()
            self._threads.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def _call_on(threads: Executor, provide: BlockingProvide, request: Any) -> SharedState | None:
    return await asyncio.get_running_loop().run_in_executor(threads, provide, request)
