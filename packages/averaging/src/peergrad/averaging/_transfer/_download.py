"""A download chooses a manifest, fetches its chunks, and chooses again if its donors give out."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, TypeAlias

import torch

from peergrad.averaging._errors import NoStateError
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.averaging._transfer._assembler import StateAssembler
from peergrad.averaging._transfer._context import DownloadContext
from peergrad.averaging._transfer._donor_pool import DonorPool
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.averaging._transfer._picker import ChunkPicker
from peergrad.averaging._transfer._states import DownloadedState
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, WaitNotice, deadline, wait_at_most

logger = logging.getLogger("peergrad.averaging")

OnOutline: TypeAlias = Callable[[Any, int], None]
OnProgress: TypeAlias = Callable[[int, int], None]


class Download:
    """Runs one call of `download`, and frees all its memory unless that succeeds."""

    def __init__(
        self,
        context: DownloadContext,
        donors: Iterable[PeerId],
        *,
        reuse: Sequence[torch.Tensor | None],
        on_outline: OnOutline | None,
        on_progress: OnProgress | None,
    ) -> None:
        self._context = context
        self._offload = context.node.runtime.offload
        self._pool = DonorPool(context, donors)
        self._reuse = reuse
        self._on_outline = on_outline
        self._on_progress = on_progress
        self._assembler: StateAssembler | None = None
        self._received_at_last_notice = 0

    async def run(self, timeout: float | None) -> DownloadedState:
        try:
            with WaitNotice(logger, self._describe_wait):
                return await self._run(timeout)
        finally:
            self._hold(None)

    def _describe_wait(self) -> str | None:
        """While chunks arrive, a caller that has `on_progress` tells its user by itself."""
        before = self._received_at_last_notice
        self._received_at_last_notice = received = self._context.received.total()
        if self._on_progress is not None and received > before:
            return None
        return f"still waiting for the state:{self._pool.describe()}"

    async def _run(self, timeout: float | None) -> DownloadedState:
        def explain() -> str:
            return f"the state did not arrive in {timeout:g} s:{self._pool.describe()}"

        try:
            async with deadline(timeout, explain):
                assembler = await self._assemble()
        finally:
            await self._pool.close()
        unneeded = {each.peer_id: 0 for each in self._pool.serving(assembler.manifest)}
        return DownloadedState(
            state=await self._offload(assembler.unpack),
            version=assembler.manifest.version,
            donors=MappingProxyType(unneeded | self._context.received),
        )

    async def _assemble(self) -> StateAssembler:
        assembler: StateAssembler | None = None
        manifests = 0
        while manifests < self._context.limits.max_manifests:
            manifest = await self._choose(begun=assembler.manifest if assembler else None)
            if assembler is None or manifest != assembler.manifest:
                if not await self._is_acceptable(manifest):
                    continue
                assembler = await self._offload(partial(self._allocate, manifest, assembler))
                self._hold(assembler)
                manifests += 1
            if await self._fetch(assembler) and await self._decode(assembler):
                return assembler
            self._pool.recall()
        raise NoStateError(f"the donors moved on {manifests} times:{self._pool.describe()}")

    def _hold(self, assembler: StateAssembler | None) -> None:
        if self._assembler is not None:
            self._assembler.release()
        self._assembler = assembler

    async def _choose(self, *, begun: Manifest | None) -> Manifest:
        pool = self._pool
        while True:
            await self._wait_until(lambda: bool(pool.offers()) or not pool.clients)
            if not pool.clients:
                text = f"no donor gave its state:{pool.describe()}"
                raise NoStateError(text, declined=pool.declined)
            patience = self._patience(max(manifest.size for manifest in pool.offers()))
            all_answered = self._wait_until(lambda: pool.offers().total() == len(pool.clients))
            await wait_at_most(patience, all_answered)
            if offers := pool.offers():
                return max(offers, key=lambda each: (each == begun, each.version, offers[each]))

    def _patience(self, state_bytes: int) -> float:
        limits = self._context.limits
        if self._context.background:
            return limits.max_patience_seconds
        seconds = state_bytes / limits.patience_bytes_per_second
        return min(max(seconds, limits.min_patience_seconds), limits.max_patience_seconds)

    async def _is_acceptable(self, manifest: Manifest) -> bool:
        if self._on_outline is None:
            return True
        outline = await self._offload(partial(_with_meta_tensors, manifest))
        try:
            self._on_outline(outline, manifest.version)
        except ProtocolError as error:
            self._turn_down(manifest, str(error))
            return False
        return True

    def _turn_down(self, manifest: Manifest, reason: str) -> None:
        for client in self._pool.serving(manifest):
            self._pool.drop(client, reason)

    def _allocate(self, manifest: Manifest, earlier: StateAssembler | None) -> StateAssembler:
        assembler = StateAssembler(manifest)
        if earlier is not None:
            assembler.inherit(earlier)
        assembler.reuse(self._reuse)
        return assembler

    async def _fetch(self, assembler: StateAssembler) -> bool:
        """Tells whether all has arrived. If not, nobody serves the manifest any more."""
        manifest, missing, received = assembler.manifest, assembler.missing, self._context.received
        picker = ChunkPicker(missing)
        complete_at = received.total() + sum(manifest.chunks[index].size for index in missing)
        while True:
            if self._on_progress is not None:
                self._on_progress(manifest.size - (complete_at - received.total()), manifest.size)
            if picker.is_complete:
                return True
            self._pool.replace_failed()
            self._pool.replace_slow()
            if not (clients := self._pool.serving(manifest)):
                return False
            self._pool.set_aside_all_but(manifest)
            for client in clients:
                client.assign(assembler, picker)
            await self._context.changes.wait()

    async def _decode(self, assembler: StateAssembler) -> bool:
        """Tells whether it worked. The hashes matched, so all its donors have the same fault."""
        try:
            if assembler.manifest.encodings:
                await self._offload(assembler.decode)
        except ProtocolError as error:
            self._turn_down(assembler.manifest, str(error))
            return False
        return True

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            self._pool.replace_failed()
            if condition():
                return
            await self._context.changes.wait()


def _with_meta_tensors(manifest: Manifest) -> Any:
    packed = PackedState.empty(manifest.outline, device="meta", max_bytes=manifest.decoded_size)
    return packed.unpack()
