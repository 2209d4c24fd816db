"""Downloads the run's state every so often, and puts it on the shelf."""

import asyncio
import logging
import os
from dataclasses import replace

from peergrad.monitor._report import Checkpoints
from peergrad.monitor._shelf import Shelf
from peergrad.optim import AsyncProgressTracker, save_checkpoint
from peergrad.utils import PeergradError, Runtime, UsageError

logger = logging.getLogger("peergrad.monitor")

POLL_SECONDS = 1.0
RETRY_SECONDS = 30.0


class Saver:
    def __init__(self, tracker: AsyncProgressTracker, shelf: Shelf, runtime: Runtime) -> None:
        self._tracker = tracker
        self._shelf = shelf
        self._runtime = runtime
        self.state = Checkpoints(step=shelf.latest_step(), saved_at=None, error=None)

    async def run(self) -> None:
        """The first is saved at once, so that a fault shows while the user is still looking."""
        while True:
            try:
                pause = self._shelf.seconds_between if await self._save() else POLL_SECONDS
            # torch reports a failed allocation as a RuntimeError.
            except (PeergradError, OSError, MemoryError, RuntimeError) as error:
                pause = RETRY_SECONDS
                if (cause := str(error) or type(error).__name__) != self.state.error:
                    logger.warning("no checkpoint was saved: %s", cause)
                self.state = replace(self.state, error=cause)
            await asyncio.sleep(min(pause, self._shelf.seconds_between))

    async def _save(self) -> bool:
        """Returns whether the run had a step that the shelf lacked."""
        if not self._is_new(self._tracker.status().step):
            return False
        checkpoint = await self._tracker.download_checkpoint(max_bytes=_memory_bytes())
        if not self._is_new(step := checkpoint["history"]["step"]):
            return False
        # Since we began, the folder may have been deleted, or taken by another run's monitor.
        await self._runtime.offload(self._shelf.claim)
        path = self._shelf.path_for(step)
        await self._runtime.offload(lambda: save_checkpoint(checkpoint, path))
        await self._runtime.offload(self._shelf.prune)
        self.state = Checkpoints(step=step, saved_at=self._runtime.wall_clock(), error=None)
        logger.info("saved %s", path)
        return True

    def _is_new(self, step: int) -> bool:
        latest = self._shelf.latest_step() or 0
        # A swarm that began again by mistake must not push out the work that it forgot.
        if 0 < step < latest:
            raise UsageError(
                f"the run is behind the saved step {latest}; restore a trainer from "
                f"{self._shelf.folder}, or save to another folder"
            )
        return step > latest


def _memory_bytes() -> int:
    """A larger state is refused with a reason, rather than getting the monitor killed."""
    if not hasattr(os, "sysconf"):
        return 2**60
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
