"""One service both offers a state and downloads one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from peergrad.averaging._codecs._choices import as_codec
from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._tensors._packed_state import DEFAULT_MAX_STATE_BYTES
from peergrad.averaging._transfer._context import DownloadContext
from peergrad.averaging._transfer._download import Download, OnOutline, OnProgress
from peergrad.averaging._transfer._limits import TransferLimits
from peergrad.averaging._transfer._messages import StateQuery, protocol_id
from peergrad.averaging._transfer._pacing import DownloadPriority
from peergrad.averaging._transfer._server import HashedStateCache, Provide, StateServer
from peergrad.averaging._transfer._states import DownloadedState
from peergrad.dht import AsyncDHT
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import (
    AsyncResource,
    UsageError,
    require_int,
    require_name,
    require_number,
    require_plain_function,
)


class AsyncStateTransfer(AsyncResource):
    """Offers a state to the other transfers called `name`, and downloads theirs.

    Args:
        dht: An `AsyncDHT`, or an `AsyncNode` that knows the donors' addresses.
        name: What the transfers have in common. Several names may share a node.
        provide: Gets a downloader's `request`, and returns the state for it, or None if there is
            none. It may raise `DeclinedError` instead. It is cancelled after 120 s, or when the
            downloader leaves. Without it, this peer only downloads.
        codec: How the float tensors of our state travel, and the only lossy form in which we take
            another's: a name, a `Codec` or a `CodecChoice`. For a choice, a tensor's name is its
            dotted path in the state, and its role the first key. By default nothing is lost.
    """

    def __init__(
        self,
        dht: AsyncDHT | AsyncNode,
        name: str,
        *,
        provide: Provide | None = None,
        codec: str | CodecChoice = "none",
        limits: TransferLimits | None = None,
    ) -> None:
        if not isinstance(dht, AsyncDHT | AsyncNode):
            raise UsageError(f"dht must be an AsyncDHT or an AsyncNode, not {type(dht).__name__}")
        if provide is not None and not callable(provide):
            raise UsageError(f"provide must be a function, not {provide!r:.80}")
        self._codec = as_codec(codec)
        super().__init__(parent=dht)
        self._node = dht.node if isinstance(dht, AsyncDHT) else dht
        self._protocol = protocol_id(require_name("name", name))
        self._provide = provide
        self._limits = limits or TransferLimits()
        self._is_serving = False
        self._priority = DownloadPriority()

    async def download(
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
        """Returns the whole of one state, or raises `NoStateError` with what each donor did.

        Of the states on offer it takes the highest version, then the one with the most donors.
        After the first answer it waits 50 ms for the others, and up to a second if the state is
        large. A donor that fails is replaced, and one that is cut off is dialled again for 30 s.

        Args:
            donors: Whom to ask. The first four are asked at once, and the rest are spares.
            request: A small value for each donor's `provide`.
            reuse: Tensors that may equal the state's, in the order of `PackedState.tensors`.
                Chunks that match are copied and not fetched, unless their tensor travels encoded.
                They are only read, and not at all on a device that allows only one thread.
            on_outline: Gets each chosen state, with meta tensors, and its version, before any
                memory is taken. If it raises `ProtocolError`, that state's donors are dropped.
            on_progress: Gets the bytes of the chosen state that are here, and all of them, as
                chunks arrive.
            background: Pauses while another download of this transfer is moving data.
            max_bytes: Donors of a state that is larger, once decoded, are dropped.
            timeout: The seconds allowed for the whole call. By default there is no limit.
        """
        require_plain_function("on_outline", on_outline, allow_none=True)
        require_plain_function("on_progress", on_progress, allow_none=True)
        if timeout is not None:
            timeout = require_number("timeout", timeout)
        local = _require_all("reuse", reuse, torch.Tensor, allow_none=True)
        others = dict.fromkeys(_require_all("donors", donors, PeerId))
        others.pop(self._node.peer_id, None)
        # Chunks that come unasked can be neither held back nor saved.
        eager = not background and all(each is None for each in local)
        query = StateQuery(self._node.runtime.random.getrandbits(64), request, eager)
        try:
            query.encode()
        except UsageError as error:
            raise UsageError(f"request cannot be sent: {error}") from None
        context = DownloadContext(
            node=self._node,
            protocol=self._protocol,
            limits=self._limits,
            query=query,
            max_bytes=require_int("max_bytes", max_bytes, minimum=0),
            codec=self._codec,
            background=background,
            priority=self._priority,
        )
        download = Download(
            context, others, reuse=local, on_outline=on_outline, on_progress=on_progress
        )
        return await self._call(download.run(timeout))

    async def _open(self) -> None:
        if self._provide is not None:
            offload = self._node.runtime.offload
            cache = HashedStateCache(self._tasks, offload, self._codec)
            server = StateServer(self._provide, cache, offload, self._limits)
            self._node.add_handler(self._protocol, server.serve)
            self._is_serving = True

    async def _close(self) -> None:
        if self._is_serving:  # If not, the handler is another transfer's.
            await self._node.remove_handler(self._protocol)


def _require_all(name: str, values: object, kind: type, *, allow_none: bool = False) -> list[Any]:
    if isinstance(values, Iterable) and not isinstance(values, kind):
        items = list(values)
        if all(isinstance(each, kind) or (allow_none and each is None) for each in items):
            return items
    raise UsageError(f"{name} must be a list of {kind.__name__}s, not {values!r:.80}")
