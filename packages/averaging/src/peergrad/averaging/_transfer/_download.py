"""One download: choose a manifest, fetch its chunks, and choose again if its donors give out."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, TypeAlias

import torch

from peergrad.averaging._errors import NoStateError
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.averaging._transfer._assembly import Assembly
from peergrad.averaging._transfer._job import Job
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.averaging._transfer._panel import Panel
from peergrad.averaging._transfer._schedule import Schedule
from peergrad.averaging._transfer._states import DownloadedState
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, deadline

OnOutline: TypeAlias = Callable[[Any, int], None]
OnProgress: TypeAlias = Callable[[int, int], None]

# After the first manifest, others are awaited for as long as its state would take at this speed,
# since the less there is to fetch, the less a better choice is worth.
PATIENCE_BYTES_PER_SECOND = 16 * 2**20
MIN_PATIENCE_SECONDS = 0.05
MAX_PATIENCE_SECONDS = 1.0
# Donors that keep breaking off and coming back with a newer state must not keep us for ever.
MAX_MANIFESTS = 16


class Download:
    def __init__(
        self,
        job: Job,
        donors: Iterable[PeerId],
        *,
        reuse: Sequence[torch.Tensor | None],
        on_outline: OnOutline | None,
        on_progress: OnProgress | None,
    ) -> None:
        self._job = job
        self._offload = job.node.runtime.offload
        self._panel = Panel(job, donors)
        self._reuse = reuse
        self._on_outline = on_outline
        self._on_progress = on_progress
        self._assembly: Assembly | None = None

    async def run(self, timeout: float | None) -> DownloadedState:
        try:
            return await self._run(timeout)
        finally:
            self._hold(None)

    async def _run(self, timeout: float | None) -> DownloadedState:
        def explain() -> str:
            return f"the state did not arrive in {timeout:g} s:{self._panel.describe()}"

        try:
            async with deadline(timeout, explain):
                assembly = await self._assemble()
        finally:
            await self._panel.close()
        unneeded = {each.peer_id: 0 for each in self._panel.serving(assembly.manifest)}
        return DownloadedState(
            state=await self._offload(assembly.unpack),
            version=assembly.manifest.version,
            donors=MappingProxyType(unneeded | self._job.received),
        )

    async def _assemble(self) -> Assembly:
        assembly: Assembly | None = None
        manifests = 0
        while manifests < MAX_MANIFESTS:
            manifest = await self._choose(begun=assembly.manifest if assembly else None)
            if assembly is None or manifest != assembly.manifest:
                if not await self._is_acceptable(manifest):
                    continue
                assembly = await self._offload(partial(self._allocate, manifest, assembly))
                self._hold(assembly)
                manifests += 1
            if await self._fetch(assembly) and await self._decode(assembly):
                return assembly
            self._panel.recall()
        raise NoStateError(f"the donors moved on {MAX_MANIFESTS} times:{self._panel.describe()}")

    def _hold(self, assembly: Assembly | None) -> None:
        if self._assembly is not None:
            self._assembly.release()
        self._assembly = assembly

    async def _choose(self, *, begun: Manifest | None) -> Manifest:
        panel = self._panel
        while True:
            await self._wait_until(lambda: bool(panel.offers()) or not panel.sources)
            if not panel.sources:
                raise NoStateError(f"no donor gave its state:{panel.describe()}")
            patience = self._patience(max(manifest.size for manifest in panel.offers()))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._wait_until(lambda: panel.offers().total() == len(panel.sources))
            if offers := panel.offers():
                return max(offers, key=lambda each: (each == begun, each.version, offers[each]))

    def _patience(self, state_bytes: int) -> float:
        if self._job.background:
            return MAX_PATIENCE_SECONDS
        seconds = state_bytes / PATIENCE_BYTES_PER_SECOND
        return min(max(seconds, MIN_PATIENCE_SECONDS), MAX_PATIENCE_SECONDS)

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
        for source in self._panel.serving(manifest):
            self._panel.drop(source, reason)

    def _allocate(self, manifest: Manifest, earlier: Assembly | None) -> Assembly:
        assembly = Assembly(manifest)
        assembly.reuse(self._reuse)
        if earlier is not None:
            assembly.inherit(earlier)
        return assembly

    async def _fetch(self, assembly: Assembly) -> bool:
        """Tells whether all has arrived. If not, nobody serves the manifest any more."""
        manifest, missing, received = assembly.manifest, assembly.missing, self._job.received
        schedule = Schedule(missing)
        complete_at = received.total() + sum(manifest.chunks[index].size for index in missing)
        while True:
            if self._on_progress is not None:
                self._on_progress(manifest.size - (complete_at - received.total()), manifest.size)
            if schedule.is_complete:
                return True
            self._panel.replace_failed()
            self._panel.replace_slow()
            if not (sources := self._panel.serving(manifest)):
                return False
            self._panel.set_aside_all_but(manifest)
            for source in sources:
                source.assign(assembly, schedule)
            await self._job.changes.wait()

    async def _decode(self, assembly: Assembly) -> bool:
        """Tells whether it worked. The hashes matched, so all its donors have the same fault."""
        try:
            if assembly.manifest.encodings:
                await self._offload(assembly.decode)
        except ProtocolError as error:
            self._turn_down(assembly.manifest, str(error))
            return False
        return True

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            self._panel.replace_failed()
            if condition():
                return
            await self._job.changes.wait()


def _with_meta_tensors(manifest: Manifest) -> Any:
    packed = PackedState.empty(manifest.outline, device="meta", max_bytes=manifest.decoded_size)
    return packed.unpack()
