"""Downloads the run's state every so often, and saves it in the store.

It deletes only whole checkpoints of the lineage that it has just saved. A run that began again has
another lineage, and gets a subfolder, so that neither its work nor the earlier run's is lost.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from peergrad.monitor._report import CheckpointStatus
from peergrad.monitor._storage._inventory import Inventory
from peergrad.monitor._storage._store import CheckpointStore, delete_from, protect
from peergrad.optim import (
    AsyncProgressTracker,
    checkpoint_path,
    list_checkpoints,
    save_checkpoint,
)
from peergrad.utils import PeergradError, Runtime, UsageError, file_kind, race

logger = logging.getLogger("peergrad.monitor")

POLL_SECONDS = 1.0
RETRY_SECONDS = 30.0


class CheckpointSaver:
    """Saves each new step that is due. It names a failure in `state`, and tries again."""

    def __init__(
        self,
        tracker: AsyncProgressTracker,
        store: CheckpointStore,
        runtime: Runtime,
        is_pipeline: Callable[[], bool],
    ) -> None:
        self._is_pipeline = is_pipeline
        self._tracker = tracker
        self._store = store
        self._runtime = runtime
        self.state = CheckpointStatus(step=None, saved_at=None, error=None)
        self._inventory = Inventory()
        self._last_saved: tuple[str | None, int] = None, 0
        self._one_save = asyncio.Lock()
        self._downloading: tuple[str | None, int] | None = None
        self._is_outdated = asyncio.Event()

    async def run(self) -> None:
        """The first is saved at once, so that a fault shows while the user is still looking."""
        clock, seconds_between = self._runtime.clock, self._store.seconds_between
        due_at, was_finished = clock(), False
        while True:
            is_finished = self._tracker.status().finished
            # The end is saved at once, since a script may exit without `close()`.
            if clock() >= due_at or (is_finished and not was_finished):
                pause = await self._try_to_save()
                due_at = clock() + min(pause, seconds_between)
            was_finished = is_finished
            await asyncio.sleep(min(POLL_SECONDS, seconds_between))

    async def save_last(self) -> None:
        """The trainers wait only so long, so the download of an earlier step must give way."""
        status = self._tracker.status()
        if self._downloading != (status.lineage, status.step):
            self._is_outdated.set()
        await self._try_to_save()

    async def _try_to_save(self) -> float:
        """Saves the run's step if it is new, and returns how long the next try can wait."""
        async with self._one_save:
            self._is_outdated.clear()
            try:
                return self._store.seconds_between if await self._save() else POLL_SECONDS
            # torch reports a failed allocation as a RuntimeError.
            except (PeergradError, OSError, MemoryError, RuntimeError) as error:
                if (cause := str(error) or type(error).__name__) != self.state.error:
                    logger.warning("no checkpoint was saved: %s", cause)
                self.state = replace(self.state, error=cause)
                return RETRY_SECONDS

    async def _save(self) -> bool:
        """Returns whether the run had a step that the store lacked."""
        if self._is_pipeline():
            raise UsageError("a pipeline's peers save their own stages; give each a checkpoint_dir")
        offload = self._runtime.offload
        if self.state.step is None:
            latest = await offload(lambda: self._inventory.latest_step(self._store.folder))
            self.state = replace(self.state, step=latest)
        status = self._tracker.status()
        if not status.step or (status.lineage, status.step) == self._last_saved:
            return False
        if (path := await offload(lambda: self._path_for(status.lineage, status.step))) is None:
            return False
        is_new_folder = not file_kind(path.parent)
        self._downloading = status.lineage, status.step
        download = self._tracker.download_checkpoint(max_bytes=_memory_bytes())
        if not isinstance(checkpoint := await race(download, self._is_outdated.wait()), dict):
            return False
        if (path := await offload(lambda: self._write(checkpoint))) is None:
            return False
        step = checkpoint["history"]["step"]
        if is_new_folder and path.parent != self._store.folder:
            logger.warning(
                "the run does not descend from the checkpoints in %s, so its own go to %s; "
                "if it began again by mistake, restore a trainer from the earlier ones",
                self._store.folder,
                path.parent,
            )
        self._last_saved = checkpoint["lineage"], step
        self.state = CheckpointStatus(step=step, saved_at=self._runtime.wall_clock(), error=None)
        logger.info("saved %s", path)
        return True

    def _write(self, checkpoint: dict[str, Any]) -> Path | None:
        # Since we began, the folder may have been deleted, or taken by another monitor.
        self._store.claim()
        self._inventory.forget()
        lineage = checkpoint["lineage"]
        if (path := self._path_for(lineage, checkpoint["history"]["step"])) is not None:
            save_checkpoint(checkpoint, path)
            ours = self._inventory.of_lineage(path.parent, lineage)
            delete_from(path.parent, ours[: -self._store.keep])
        return path

    def _path_for(self, lineage: str | None, step: int) -> Path | None:
        """Returns None if that step has been saved, or is the run's start."""
        if lineage is None:
            return None
        folder = self._folder_for(lineage)
        latest = self._inventory.latest_step(folder) or 0
        if step < latest:
            # It has resumed from an older checkpoint, so it will not descend from these.
            protect(list_checkpoints(folder).values())
            raise UsageError(
                f"the run is behind the saved step {latest}; restore a trainer from {folder}, or "
                "save to another folder"
            )
        if step == latest:
            return None
        if file_kind(path := checkpoint_path(folder, step)):
            raise UsageError(f"{path} is damaged; delete it to have that step saved again")
        return path

    def _folder_for(self, lineage: str) -> Path:
        """The store's own folder belongs to the lineage of its latest whole checkpoint."""
        top, own = self._store.folder, self._store.folder / f"lineage-{lineage}"
        is_ours = self._inventory.is_open_to(top, lineage)
        return top if is_ours and not file_kind(own) else own


def _memory_bytes() -> int:
    """A larger state is refused with a reason, rather than getting the monitor killed."""
    if not hasattr(os, "sysconf"):
        return 2**60
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
