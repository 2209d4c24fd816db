"""Keeps a peer's `checkpoint_dir`: it finds the checkpoint to resume from, and the last few.

A folder holds one line of checkpoints, each further on than the one before. A checkpoint that does
not continue the line of the top folder goes to a subfolder, so it never takes the place of another.
"""

import logging
import operator
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from peergrad.optim._checkpoint._contents import read_files, read_outline
from peergrad.optim._checkpoint._damage import DamagedCheckpointError
from peergrad.optim._checkpoint._folder import checkpoint_path, require_path, save_checkpoint
from peergrad.optim._checkpoint._format import history_of, require_checkpoint
from peergrad.optim._state._history import History
from peergrad.utils import UsageError, file_kind

logger = logging.getLogger("peergrad.optim")

T = TypeVar("T")

KEPT_CHECKPOINTS = 3
LOCK_SECONDS = 600.0
_LOCK_FILE = ".saving.lock"
# An empty round or the run's end changes a step that may have been saved already. The new
# checkpoint has this suffix until the old one has gone, so that one of them is always there.
_SUCCESSOR = ".next"
_NAME = re.compile(rf"step-[0-9]+({re.escape(_SUCCESSOR)})?")


class CheckpointDirectory:
    """Any thread may use it, and several peers may share its folder."""

    def __init__(self, path: object) -> None:
        self.path = require_path(path, "checkpoint_dir").absolute()
        if any(file_kind(each) == "file" for each in (self.path, *self.path.parents)):
            raise UsageError(f"checkpoint_dir must be a folder, and {self.path} cannot be one")
        self._damaged: set[Path] = set()

    def latest(self) -> dict[str, Any] | None:
        """Returns the whole checkpoint that is furthest on. It raises if all are damaged."""
        faults: list[str] = []
        try:
            saved = {p: h for each in self._folders() for p, h in _survey(each, faults).items()}
            for path in _best_first(saved):
                try:
                    checkpoint = read_files(path)
                except DamagedCheckpointError as error:
                    faults.append(str(error))
                    self._damaged.add(path)
                    continue
                for fault in faults:
                    logger.warning("%s; it is passed over for %s", fault, path.name)
                return checkpoint
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror or error}") from None
        if faults:
            text = f"{self.path} has no whole checkpoint; empty it to begin the run again:"
            raise DamagedCheckpointError("\n  ".join([text, *faults]))
        return None

    def has_lineage(self, lineage: str | None) -> bool:
        """Tells whether it holds a checkpoint of that lineage, or with None of any."""
        saved = (each for folder in self._folders() for each in _survey(folder, []).values())
        return any(lineage in (None, each.lineage.hex()) for each in saved)

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Raises `OSError` or `UsageError`. It deletes nothing before the new one is whole."""
        history = history_of(checkpoint)
        assert history is not None
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / _LOCK_FILE, timeout=LOCK_SECONDS):
            lines = {each: self._line_in(each) for each in self._folders()}
            if any(history in line.values() for line in lines.values()):
                return
            folder = next(
                (each for each, line in lines.items() if _continues(history, line)),
                self.path / f"lineage-{history.lineage.hex()}-{history.digest[:4].hex()}",
            )
            for draft in folder.glob(".step-*.partial"):  # A kill has left it, as we hold the lock.
                shutil.rmtree(draft, ignore_errors=True)
            self._add(checkpoint, checkpoint_path(folder, history.step), lines.get(folder, {}))

    def _add(self, checkpoint: dict[str, Any], path: Path, line: dict[Path, History]) -> None:
        successor = path.with_name(path.name + _SUCCESSOR)
        if successor in line:  # A kill came before it had taken the place of the old one.
            _replace(path, successor)
            line[path] = line.pop(successor)
        if line.pop(path, None) is None:
            save_checkpoint(checkpoint, path)
        else:
            save_checkpoint(checkpoint, successor)
            _replace(path, successor)
        self._damaged.discard(path)
        for old in sorted(line, key=lambda each: line[each].progress)[: 1 - KEPT_CHECKPOINTS]:
            _delete(old)

    def _folders(self) -> list[Path]:
        return [self.path, *sorted(self.path.glob("lineage-*"))]

    def _line_in(self, folder: Path) -> dict[Path, History]:
        return {p: each for p, each in _survey(folder, []).items() if p not in self._damaged}


def best_to_resume(checkpoints: Sequence[object], live: History | None) -> object:
    """Returns the one that is furthest on, or None. `live` is the history of the run's peers.

    One that is behind those still spares us a part of the download. But a finished one of another
    lineage would overrule them, however few its samples.
    """
    histories: dict[int, History] = {}
    for at, each in enumerate(checkpoints):
        if each is not None and (ours := history_of(require_checkpoint(each))):
            is_foreign = live and live.lineage != ours.lineage and live.samples > ours.samples
            histories |= {} if is_foreign else {at: ours}
    return next((checkpoints[at] for at in _best_first(histories)), None)


def _best_first(histories: Mapping[T, History]) -> list[T]:
    """An end counts only within its lineage, or that of a short trial would hide a long run."""

    def rank(key: T) -> tuple[int, ...]:
        kin = (each for each in histories.values() if each.lineage == histories[key].lineage)
        return max(each.samples for each in kin), *histories[key].progress

    return sorted(histories, key=rank, reverse=True)


def _survey(folder: Path, faults: list[str]) -> dict[Path, History]:
    """Reads only their outlines, and adds to `faults` for each that it cannot read."""
    histories = {}
    for path in sorted(folder.iterdir()) if file_kind(folder) == "folder" else ():
        if _NAME.fullmatch(path.name):
            try:
                history = history_of(read_outline(path, verify=False))
            except DamagedCheckpointError as error:
                faults.append(str(error))
            else:
                assert history is not None
                histories[path] = history
    return histories


def _continues(history: History, line: dict[Path, History]) -> bool:
    """A checkpoint records no ancestors, so we take each earlier one of our lineage for one."""
    ours = history.step, *history.progress
    return all(
        each.lineage in (history.lineage, b"")
        and all(map(operator.le, (each.step, *each.progress), ours))
        and each.progress != history.progress
        and (each.step < history.step or each.samples == history.samples)
        for each in line.values()
    )


def _replace(path: Path, successor: Path) -> None:
    if file_kind(path):
        _delete(path)
    successor.rename(path)


def _delete(path: Path) -> None:
    """It is renamed first, so that a kill leaves no half of a checkpoint under such a name."""
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.old.partial")))
