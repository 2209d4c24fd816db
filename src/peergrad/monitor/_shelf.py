"""The folder in which the monitor keeps one run's latest checkpoints."""

import os
import re
import shutil
from pathlib import Path

from peergrad.utils import UsageError, read_text_file

# It marks the folder as the monitor's, since old checkpoints in it get deleted.
OWNER_FILE = "run-id.txt"


class Shelf:
    def __init__(self, folder: Path, run_id: str, *, seconds_between: float, keep: int) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self.seconds_between = seconds_between
        self._run_id = run_id
        self._keep = keep
        self.claim()

    def claim(self) -> None:
        """Makes the folder, or takes it if any checkpoints in it are a monitor's of this run."""
        try:
            self._claim()
        except OSError as error:
            cause = "it is a file" if self.folder.is_file() else error.strerror
            raise UsageError(f"cannot keep checkpoints in {self.folder}: {cause}") from None

    def latest_step(self) -> int | None:
        return max(self._checkpoints(), default=None)

    def path_for(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def prune(self) -> None:
        """Deletes all but the latest few, and the drafts that a crash has left."""
        for _, path in sorted(self._checkpoints().items())[: -self._keep]:
            # So that a crash leaves no half of a checkpoint under a checkpoint's name.
            path.rename(path.with_name(f".{path.name}.old.partial"))
        for draft in self.folder.glob(".step-*.partial"):
            shutil.rmtree(draft, ignore_errors=True)

    def _claim(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        marker = self.folder / OWNER_FILE
        if not self._checkpoints():
            marker.write_text(f"{self._run_id}\n", encoding="utf-8")
        elif not marker.exists():
            raise UsageError(f"{self.folder} has checkpoints that no monitor saved; choose another")
        elif (owner := read_text_file("file", marker)) != self._run_id.strip():
            raise UsageError(f"{self.folder} has checkpoints of the run {owner!r}; choose another")

    def _checkpoints(self) -> dict[int, Path]:
        matches = (re.fullmatch("step-([0-9]+)", each.name) for each in self.folder.glob("step-*"))
        return {int(match[1]): self.folder / match[0] for match in matches if match}
