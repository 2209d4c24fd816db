"""Knows which of the saved checkpoints are whole, and the lineage of each."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from peergrad.optim import DamagedCheckpointError, checkpoint_lineage, list_checkpoints
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.monitor")


class _Finding(NamedTuple):
    """One that cannot be read for another reason, such as a newer format, has no lineage."""

    lineage: str | None = None
    is_damaged: bool = False


class Inventory:
    """It passes over what `load_checkpoint` would. A check reads every byte, so it is kept."""

    def __init__(self) -> None:
        self._findings: dict[Path, _Finding] = {}
        self._reported: set[Path] = set()

    def forget(self) -> None:
        """Has each checkpoint checked again, as it must be before any is deleted."""
        self._findings.clear()

    def latest_step(self, folder: Path) -> int | None:
        return next((step for step, _ in self._latest_first(folder)), None)

    def is_open_to(self, folder: Path, lineage: str) -> bool:
        """Tells whether the folder's latest checkpoint, if it has one, is of that lineage."""
        return next((each.lineage == lineage for _, each in self._latest_first(folder)), True)

    def of_lineage(self, folder: Path, lineage: str) -> list[Path]:
        """Returns the earliest first."""
        saved = list_checkpoints(folder).values()
        return [path for path in saved if self._finding_for(path).lineage == lineage]

    def _latest_first(self, folder: Path) -> Iterator[tuple[int, _Finding]]:
        for step, path in reversed(list_checkpoints(folder).items()):
            if not (finding := self._finding_for(path)).is_damaged:
                yield step, finding

    def _finding_for(self, path: Path) -> _Finding:
        if path not in self._findings:
            self._findings[path] = self._check(path)
        return self._findings[path]

    def _check(self, path: Path) -> _Finding:
        try:
            return _Finding(checkpoint_lineage(path))
        except DamagedCheckpointError as error:
            if path not in self._reported:
                self._reported.add(path)
                logger.warning("%s; it does not count among those that are kept", error)
            return _Finding(is_damaged=True)
        except UsageError:
            return _Finding()
