"""Saves a checkpoint as a folder, whole or not at all, and finds the one to load among several."""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from safetensors import SafetensorError

from peergrad.optim._checkpoint._contents import (
    FILES,
    STATE_FILE,
    read_files,
    read_outline,
    write_files,
)
from peergrad.optim._checkpoint._damage import CHECKSUMS_FILE, DamagedCheckpointError
from peergrad.optim._checkpoint._format import history_of, require_checkpoint
from peergrad.optim._checkpoint._tensor_files import flush_file, flush_folder
from peergrad.utils import UsageError, file_kind, require_flag

logger = logging.getLogger("peergrad.optim")

Reader: TypeAlias = Callable[[Path], dict[str, Any]]

_STEP_NAME = re.compile("step-([0-9]+)")


def save_checkpoint(state_dict: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes an `Optimizer.state_dict()` as the new folder `path`, whole or not at all.

    `safetensors.torch.load_model` reads its `model.safetensors` into the plain model. If frozen
    weights are left out, that file is called `without-base.safetensors`. It replaces nothing, but
    a damaged checkpoint at `path` is renamed, so that a resumed run can go past it.
    """
    checkpoint, folder = require_checkpoint(state_dict), require_path(path)
    if (is_taken := os.path.lexists(folder)) and not _is_damaged(folder):
        raise UsageError(f"{folder} exists already; give each checkpoint a name of its own")
    draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir(parents=True)
        write_files(checkpoint, draft)
        for file in draft.iterdir():
            flush_file(file)
        flush_folder(draft)
        if is_taken:
            aside = folder.rename(folder.with_name(f"{folder.name}.damaged-{secrets.token_hex(4)}"))
            logger.warning("%s was damaged, and is now called %s", folder, aside.name)
        draft.rename(folder)
        flush_folder(folder.parent)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write the checkpoint {folder}: {_cause(error)}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def load_checkpoint(path: str | os.PathLike[str], *, verify: bool = True) -> dict[str, Any]:
    """Reads what `save_checkpoint` wrote, for `Optimizer.load_state_dict`.

    A damaged checkpoint raises `DamagedCheckpointError`. Given a folder of checkpoints called
    `step-N`, as the monitor keeps, it reads the latest whole one, and logs those that it passes
    over. With `verify=False`, it takes files that have changed since they were saved.
    """
    return _read(path, partial(read_files, verify=require_flag("verify", verify)))


def checkpoint_lineage(path: str | os.PathLike[str]) -> str | None:
    """Returns the `RunStatus.lineage` of a run that resumes from `load_checkpoint(path)`.

    It checks the files for damage as that does, so it reads all their bytes.
    """
    history = history_of(_read(path, read_outline))
    assert history is not None
    return history.lineage.hex() or None


def checkpoint_path(folder: Path, step: int) -> Path:
    """Returns where a folder of checkpoints keeps the one of `step`."""
    return folder / f"step-{step}"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints called `step-N` in `folder` by their step, the earliest first."""
    # Not `glob`, which takes a folder that we may not read for an empty one.
    entries = folder.iterdir() if file_kind(folder) == "folder" else ()
    matches = (_STEP_NAME.fullmatch(each.name) for each in entries)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def _is_damaged(folder: Path) -> bool:
    """A folder with neither of our own two files may be any model's, and is not ours to move."""
    try:
        if any(file_kind(folder / name) for name in (STATE_FILE, CHECKSUMS_FILE)):
            read_outline(folder)
    except DamagedCheckpointError:
        return True
    except (OSError, UsageError):
        pass
    return False


def _read(path: object, read: Reader) -> dict[str, Any]:
    folder = require_path(path)
    try:
        # The other files prove nothing, since a user may export a model beside the steps.
        if file_kind(folder / STATE_FILE):
            return read(folder)
        if saved := list_checkpoints(folder):
            step, checkpoint = _read_latest_whole(saved, read)
            _require_no_lineage_further_on(saved[step], step)
            return checkpoint
        is_step = _STEP_NAME.fullmatch(folder.name) and file_kind(folder) == "folder"
        if is_step or any(file_kind(folder / name) for name in FILES):
            return read(folder)  # It has lost files, which is damage.
        if file_kind(folder) == "file":
            raise UsageError(f"{folder} is a file; pass a checkpoint's folder, or use torch.load")
    except OSError as error:
        raise UsageError(f"cannot read the checkpoint {folder}: {_cause(error)}") from None
    raise UsageError(f"there is no checkpoint in {folder}")


def _read_latest_whole(saved: dict[int, Path], read: Reader) -> tuple[int, dict[str, Any]]:
    faults: list[str] = []
    for step, folder in reversed(saved.items()):
        try:
            checkpoint = read(folder)
        except DamagedCheckpointError as error:
            faults.append(str(error))
            continue
        for fault in faults:
            logger.warning("%s; it is passed over for %s", fault, folder.name)
        return step, checkpoint
    raise DamagedCheckpointError("\n  ".join(["there is no whole checkpoint:", *faults]))


def _require_no_lineage_further_on(chosen: Path, step: int) -> None:
    for other in sorted(chosen.parent.glob("lineage-*")):
        if max(list_checkpoints(other), default=0) > step:
            raise UsageError(
                f"{other} holds another lineage of the run, which is further on than {chosen}; "
                "pass the one of those two that you want"
            )
        logger.warning("%s holds another lineage of the run, which is passed over", other)


def require_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"{name} must name a folder, not {path!r:.80}")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UsageError(f"{path} is in the home of a user who does not exist") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
