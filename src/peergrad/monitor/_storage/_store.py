"""The monitor keeps one run's charts and latest checkpoints in a folder of its own."""

import os
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from peergrad.monitor._recording._time_series import SavedCharts
from peergrad.monitor._storage._charts_file import ChartsFile
from peergrad.optim import list_checkpoints
from peergrad.utils import UsageError, file_kind, read_text_file

# It marks the folder as the monitor's, since old checkpoints in it get deleted.
OWNER_FILE = "run-id.txt"
LOCK_FILE = ".lock"


class CheckpointStore:
    """Claims the folder, and holds its lock until it is closed or its process ends."""

    def __init__(self, folder: Path, run_id: str, *, seconds_between: float, keep: int) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self.seconds_between = seconds_between
        self.keep = keep
        self._run_id = run_id
        self._lock = FileLock(self.folder / LOCK_FILE, timeout=0, thread_local=False)
        self._locked: os.stat_result | None = None
        self._one_claim = threading.Lock()
        self._charts = ChartsFile(self.folder, run_id)
        self.claim()

    def read_charts(self) -> SavedCharts:
        return self._charts.read()

    def write_charts(self, charts: SavedCharts) -> None:
        self.claim()
        self._charts.write(charts)

    def claim(self) -> None:
        """Makes the folder, or takes it if any checkpoints in it are a monitor's of this run."""
        try:
            with self._one_claim:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._take_lock()
                self._mark()
        except Timeout:
            raise UsageError(
                f"another monitor saves its checkpoints in {self.folder}; choose another folder"
            ) from None
        except OSError as error:
            self.close()
            cause = "it is a file" if os.path.isfile(self.folder) else error.strerror  # noqa: PTH113
            raise UsageError(f"cannot keep checkpoints in {self.folder}: {cause}") from None
        except UsageError:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release(force=True)
        self._locked = None

    def _take_lock(self) -> None:
        path = self.folder / LOCK_FILE
        # If the folder has been deleted, our lock is on a file that nobody else can see.
        if not (self._locked and file_kind(path) and os.path.samestat(self._locked, path.stat())):
            self.close()
            self._lock.acquire()
            self._locked = path.stat()

    def _mark(self) -> None:
        marker = self.folder / OWNER_FILE
        if not list_checkpoints(self.folder):
            marker.write_text(f"{self._run_id}\n", encoding="utf-8")
        elif not file_kind(marker):
            raise UsageError(f"{self.folder} has checkpoints that no monitor saved; choose another")
        elif (owner := read_text_file("file", marker)) != self._run_id.strip():
            raise UsageError(f"{self.folder} has checkpoints of the run {owner!r}; choose another")


def protect(checkpoints: Iterable[Path]) -> None:
    """Keeps these from being deleted, also by a later monitor."""
    for path in checkpoints:
        _protection_of(path).touch()


def _protection_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.keep")


def delete_from(folder: Path, checkpoints: Iterable[Path]) -> None:
    """Deletes these unless they are protected, and the drafts that a crash has left."""
    for path in (each for each in checkpoints if not file_kind(_protection_of(each))):
        # So that a crash leaves no half of a checkpoint under a checkpoint's name.
        path.rename(path.with_name(f".{path.name}.old.partial"))
    for draft in folder.glob(".step-*.partial"):
        shutil.rmtree(draft, ignore_errors=True)
