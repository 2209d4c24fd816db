"""Keeps a peer's `checkpoint_dir`, which has a file for each stage and step that it has saved."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from peergrad.optim import (
    DamagedCheckpointError,
    History,
    load_state_file,
    read_state_label,
    save_state_file,
)
from peergrad.remote._pipeline._rules._record import RoundRecord
from peergrad.remote._pipeline._rules._status import decode_history, encode_history
from peergrad.utils import (
    MismatchError,
    ProtocolError,
    UsageError,
    deserialize,
    file_kind,
    serialize,
)

logger = logging.getLogger("peergrad.remote")

FORMAT = 1
KEPT_CHECKPOINTS = 3
LOCK_SECONDS = 600.0


class StageFile(NamedTuple):
    """A file's label says this of it."""

    stage: int
    history: History
    origin: bytes


class StageFolder:
    """Any thread may use it, and several peers may share its folder."""

    def __init__(self, path: Path, stages: int) -> None:
        self.path, self._stages = path.absolute(), stages
        if any(file_kind(each) == "file" for each in (self.path, *self.path.parents)):
            raise UsageError(f"checkpoint_dir must be a folder, and {self.path} cannot be one")
        self.faults: dict[Path, str] = {}
        """These files are damaged. They are passed over, and left in place."""

    def survey(self) -> dict[StageFile, Path]:
        """Returns the files that can be read, those that are furthest on first."""
        found = {}
        try:
            paths = sorted(self.path.iterdir()) if file_kind(self.path) else []
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror or error}") from None
        for path in paths:
            if path.match("stage-*.safetensors") and path not in self.faults:
                with self._passing_over_damage(path):
                    found[self._parse_label(path)] = path
        return dict(sorted(found.items(), key=lambda item: item[0].history.progress, reverse=True))

    def load(self, stage: int, history: History) -> tuple[Any, RoundRecord] | None:
        """Returns None if the file has gone, or proves to be damaged."""
        for each, path in self.survey().items():
            if (each.stage, each.history) == (stage, history):
                with self._passing_over_damage(path):
                    saved = load_state_file(path, is_restored=False)
                    if (record := RoundRecord.from_tree(saved["record"])).history != history:
                        raise DamagedCheckpointError(f"{path} does not match its label")
                    return saved["state"], record
        return None

    def save(self, stage: int, state: Any, record: RoundRecord) -> None:
        """Raises `OSError` or `UsageError`. It deletes nothing before the new file is whole."""
        history = record.history
        name = f"stage-{stage}-step-{history.step:06}-{history.digest[:4].hex()}.safetensors"
        label = serialize([FORMAT, self._stages, stage, encode_history(history), record.origin])
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / f".stage-{stage}.lock", timeout=LOCK_SECONDS):
            for draft in self.path.glob(f".stage-{stage}-*.partial"):  # A kill has left it.
                draft.unlink()
            if StageFile(stage, history, record.origin) not in self.survey():
                tree = {"record": record.to_tree(), "state": state}
                save_state_file(tree, self.path / name, label=label.hex())
                self.faults.pop(self.path / name, None)
            ours = [
                (each.history, path)
                for each, path in self.survey().items()
                if (each.stage, each.origin) == (stage, record.origin)
            ]
            # Another stage may have failed to save the later ones.
            for old, path in ours[KEPT_CHECKPOINTS:]:
                if old not in (history, record.saved):
                    path.unlink()

    def _parse_label(self, path: Path) -> StageFile:
        with contextlib.suppress(ProtocolError):
            match deserialize(_from_hex(read_state_label(path))):
                case [int(version), *_] if version > FORMAT:
                    raise UsageError(f"{path} has format {version}; upgrade peergrad-remote for it")
                case [1, int(stages), *_] if stages != self._stages:
                    raise MismatchError(
                        f"{path} is of a pipeline of {stages} stages, and this one has "
                        f"{self._stages}; give it a checkpoint_dir of its own"
                    )
                case [1, int(stages), int(stage), bytes(encoded), bytes(origin)]:
                    if 0 <= stage < stages and (history := decode_history(encoded)):
                        return StageFile(stage, history, origin)
        raise DamagedCheckpointError(f"{path} has a malformed label")

    @contextlib.contextmanager
    def _passing_over_damage(self, path: Path) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as error:
            if file_kind(path):  # If not, a peer that shares the folder has just deleted it.
                self.faults[path] = str(error)
                logger.warning("%s, so it is passed over", error)


def _from_hex(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
