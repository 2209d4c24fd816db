"""Keeps what `state_dict()` methods give in one file, for a service that has no run's history."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from peergrad.averaging import PackedState
from peergrad.optim._checkpoint._damage import damaged, reading
from peergrad.optim._checkpoint._tensor_files import (
    flush_file,
    flush_folder,
    read_metadata,
    read_packed,
    write_packed,
)
from peergrad.optim._state._portable import from_portable, to_portable
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import UsageError

FORMAT = "1"


def digest_of_state(state: Any) -> bytes:
    """Hashes the tensors and the plain values in it, wherever they are."""
    return digest_of_tree(to_portable(state))


def save_state_file(state: Any, path: Path, *, label: str = "") -> None:
    """Replaces the file, whole or not at all. Only one process may be writing it.

    `read_state_label` gives `label` without reading the rest.
    """
    portable, draft = to_portable(state), path.with_name(f".{path.name}.partial")
    metadata = {"peergrad_state": FORMAT, "digest": digest_of_tree(portable).hex()}
    metadata |= {"label": label} if label else {}
    try:
        try:
            write_packed(draft, PackedState.of(portable), metadata)
            flush_file(draft)
            draft.replace(path)
            flush_folder(path.parent)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot write {path}: {cause}") from None


def load_state_file(path: Path, *, like: Any = None, is_restored: bool = True) -> Any:
    """Values that could not be saved, such as functions, are taken from the state `like`.

    A state that was in a portable form already stays in that, unless it `is_restored`.
    """
    with reading(path):
        metadata = _read_metadata(path)
        portable = read_packed(path).unpack()
        if digest_of_tree(portable).hex() != metadata["digest"]:
            raise damaged(path.parent, f"{path.name} does not match its digest")
    return from_portable(portable, like) if is_restored else portable


def read_state_label(path: Path) -> str:
    with reading(path):
        return _read_metadata(path)["label"]


def _read_metadata(path: Path) -> dict[str, str]:
    metadata = read_metadata(path)
    if (version := metadata["peergrad_state"]) != FORMAT:
        raise UsageError(f"{path} has format {version:.20}; upgrade peergrad-optim for it")
    return metadata
