"""Stores a checkpoint as safetensors files. docs/internals/formats.md gives the format."""

import base64
import contextlib
import errno
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from peergrad.averaging import PackedState
from peergrad.optim._checkpoint._format import history_of, require_checkpoint
from peergrad.optim._state._tree import UNLIMITED_BYTES, layout_of
from peergrad.utils import ProtocolError, UsageError

logger = logging.getLogger("peergrad.optim")

FORMAT = "1"
WEIGHTS_FILE, STATE_FILE = "model.safetensors", "state.safetensors"


def save_checkpoint(state_dict: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes an `Optimizer.state_dict()` as the new folder `path`, whole or not at all.

    Its `model.safetensors` holds the weights under the names that the model gives them.
    """
    checkpoint, folder = require_checkpoint(state_dict), _require_path(path)
    if os.path.lexists(folder):
        raise UsageError(f"{folder} exists already; give each checkpoint a name of its own")
    weights = _under_every_name(checkpoint["weights"], checkpoint["aliases"])
    rest = PackedState.of(checkpoint | {"weights": list(checkpoint["weights"])})
    metadata = {"peergrad_folder": FORMAT, "outline": base64.b64encode(rest.outline).decode()}
    draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir(parents=True)
        _write(draft / WEIGHTS_FILE, weights, {"format": "pt"})
        _write(draft / STATE_FILE, {str(i): each for i, each in enumerate(rest.tensors)}, metadata)
        _flush_folder(draft)
        draft.rename(folder)
        _flush_folder(folder.parent)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write the checkpoint {folder}: {_cause(error)}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads what `save_checkpoint` wrote, for `Optimizer.load_state_dict`.

    Given a folder of checkpoints called `step-N`, as the monitor keeps, it reads the latest.
    """
    with _reading(path) as folder:
        outline, tensors = _outline_in(folder), _read(folder / STATE_FILE)
        rest = PackedState(outline, [tensors[str(index)] for index in range(len(tensors))])
        expected = PackedState.empty(outline, device="meta", max_bytes=UNLIMITED_BYTES).tensors
        if list(map(layout_of, rest.tensors)) != list(map(layout_of, expected)):
            raise ProtocolError(f"{STATE_FILE} does not hold the tensors that it describes")
        checkpoint, weights = rest.unpack(), _read(folder / WEIGHTS_FILE)
        checkpoint["weights"] = {name: weights[name] for name in checkpoint["weights"]}
    return require_checkpoint(checkpoint)


def checkpoint_lineage(path: str | os.PathLike[str]) -> str | None:
    """Returns the `RunStatus.lineage` of a run that resumes from `load_checkpoint(path)`.

    It reads no tensors.
    """
    with _reading(path) as folder:
        outline = PackedState.empty(_outline_in(folder), device="meta", max_bytes=UNLIMITED_BYTES)
        checkpoint = outline.unpack()
        if not isinstance(checkpoint, dict) or (history := history_of(checkpoint)) is None:
            raise ProtocolError("its history is damaged")
    return history.lineage.hex() or None


def checkpoint_path(folder: Path, step: int) -> Path:
    """Returns where a folder of checkpoints keeps the one of `step`."""
    return folder / f"step-{step}"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints called `step-N` in `folder` by their step, the earliest first."""
    # Not `glob`, which takes a folder that we may not read for an empty one.
    entries = folder.iterdir() if folder.is_dir() else ()
    matches = (re.fullmatch("step-([0-9]+)", each.name) for each in entries)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


@contextlib.contextmanager
def _reading(path: object) -> Iterator[Path]:
    """Yields the checkpoint's folder, and names it in whatever goes wrong."""
    folder = _require_path(path)
    try:
        yield (folder := _find(folder))
    except UsageError:
        raise
    except KeyError as error:
        raise UsageError(f"the checkpoint {folder} is damaged: it lacks {error}") from None
    except (OSError, SafetensorError, ProtocolError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read the checkpoint {folder}: {_cause(error)}") from None


def _outline_in(folder: Path) -> bytes:
    with safe_open(folder / STATE_FILE, framework="pt") as file:
        metadata = file.metadata() or {}
    if (version := metadata["peergrad_folder"]) != FORMAT:
        raise UsageError(f"{folder} has format {version:.20}; upgrade peergrad-optim for it")
    return base64.b64decode(metadata["outline"])


def _require_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"path must name a folder, not {path!r:.80}")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UsageError(f"{path} is in the home of a user who does not exist") from None


def _under_every_name(weights: dict[Any, Any], aliases: dict[Any, Any]) -> dict[str, Any]:
    if not all(isinstance(each, str) for each in [*weights, *aliases, *aliases.values()]):
        raise UsageError("the checkpoint is damaged: a weight's name is not a string")
    if missing := [name for name in aliases.values() if name not in weights]:
        raise UsageError(f"the checkpoint's aliases name {missing[0]!r}, which its weights lack")
    return weights | {alias: weights[name] for alias, name in aliases.items()}


def _find(path: Path) -> Path:
    if (path / STATE_FILE).exists() or (path / WEIGHTS_FILE).exists():
        return path
    if path.is_file():
        raise UsageError(f"{path} is a file; pass a checkpoint's folder, or use torch.load")
    if not (saved := list_checkpoints(path)):
        raise UsageError(f"there is no checkpoint in {path}")
    latest = saved[max(saved)]
    for other in sorted(path.glob("lineage-*")):
        if max(list_checkpoints(other), default=0) > max(saved):
            raise UsageError(
                f"{other} holds another lineage of the run, which is further on than {latest}; "
                "pass the one of those two that you want"
            )
        logger.warning("%s holds another lineage of the run, which is passed over", other)
    return latest


def _write(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    own: dict[str, torch.Tensor] = {}
    storages: set[int] = set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory.
        tensor = tensor.detach().cpu().resolve_conj().contiguous()
        is_shared = (storage := tensor.untyped_storage().data_ptr()) in storages
        own[name] = tensor.clone() if is_shared else tensor
        storages.add(storage)
    try:
        save_file(own, path, metadata)
    except KeyError as error:
        raise SafetensorError(f"safetensors cannot hold {error}; use torch.save") from None
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _read(path: Path) -> dict[str, torch.Tensor]:
    with safe_open(path, framework="pt") as file:
        # Copies, since the monitor may delete the file that they are mapped from.
        return {name: file.get_tensor(name).clone() for name in list(file.keys())}


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot flush a folder.
                raise
        finally:
            os.close(descriptor)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
