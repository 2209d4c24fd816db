"""Writes and reads the files in a checkpoint's folder, as docs/internals/formats.md has them."""

import base64
from pathlib import Path
from typing import Any

import torch

from peergrad.averaging import PackedState
from peergrad.optim._checkpoint._damage import (
    CHECKSUMS_FILE,
    damaged,
    reading,
    require_checksum,
    write_checksums,
)
from peergrad.optim._checkpoint._format import FORMAT as CHECKPOINT_FORMAT
from peergrad.optim._checkpoint._format import from_checkpoint, history_of, require_checkpoint
from peergrad.optim._checkpoint._left_out import lacking
from peergrad.optim._checkpoint._tensor_files import (
    has_stock_form,
    read_metadata,
    read_packed,
    read_tensor,
    read_tensors,
    without_values,
    write_packed,
    write_tensors,
)
from peergrad.optim._state._tree import digest_of_tree, layout_of
from peergrad.utils import UsageError, file_kind

FORMAT = "3"
WEIGHTS_FILE, STATE_FILE = "model.safetensors", "state.safetensors"
# It takes the place of `WEIGHTS_FILE`, which other programs would take for a whole model.
BASELESS_FILE = "without-base.safetensors"
FILES = WEIGHTS_FILE, BASELESS_FILE, STATE_FILE, CHECKSUMS_FILE
# These parts of a checkpoint go by the names in the model's own `state_dict()`.
_MODEL_PARTS = "weights", "extra"


def write_files(checkpoint: dict[str, Any], folder: Path) -> None:
    base = checkpoint["base"] if lacking(checkpoint) else {}
    _require_names(checkpoint["weights"] | base, checkpoint["aliases"])
    weights_file = BASELESS_FILE if base else WEIGHTS_FILE
    model: dict[str, torch.Tensor] = {}
    rest = dict(checkpoint)
    for part in filter(checkpoint.get, _MODEL_PARTS):
        stock = {name: each for name, each in checkpoint[part].items() if has_stock_form(each)}
        model |= stock
        rest[part] = checkpoint[part] | dict.fromkeys(stock)
    write_tensors(folder / weights_file, model, {"format": "pt"})
    metadata = {"peergrad_folder": FORMAT, "weights": weights_file}
    write_packed(folder / STATE_FILE, PackedState.of(rest), metadata)
    write_checksums(folder, [weights_file, STATE_FILE])


def read_files(folder: Path, *, verify: bool = True) -> dict[str, Any]:
    if _format_of(folder, verify=verify) == "1":
        return _read_format_1(folder, verify=verify)
    with reading(path := folder / STATE_FILE):
        checkpoint = _unpack(read_packed(path))
        parts = [checkpoint[part] for part in _MODEL_PARTS if part in checkpoint]
    with reading(path := _weights_path(folder)):
        model = read_tensors(path)
        for part in parts:
            part |= {name: model[name] for name in part if name in model}
    return _require_checkpoint(checkpoint, folder)


def read_outline(folder: Path, *, verify: bool = True) -> dict[str, Any]:
    """Refuses what `read_files` does, but may leave out the tensors to save memory."""
    if _format_of(folder, verify=verify) == "1":
        return _read_format_1(folder, verify=verify)
    with reading(path := folder / STATE_FILE):
        checkpoint = _unpack(without_values(read_tensor(path, "outline").numpy().tobytes()))
    if checkpoint["peergrad_format"] > CHECKPOINT_FORMAT:
        require_checkpoint(checkpoint)  # It says to upgrade.
    if history_of(checkpoint) is None:
        raise damaged(folder, f"the history in {STATE_FILE} is malformed")
    return checkpoint


def _format_of(folder: Path, *, verify: bool) -> str:
    """The checksum comes first, so that a damaged number is not taken for a newer format."""
    if is_verified := verify and file_kind(folder / CHECKSUMS_FILE):
        require_checksum(folder / STATE_FILE)
    with reading(folder / STATE_FILE):
        version = read_metadata(folder / STATE_FILE)["peergrad_folder"]
    if version == "1":
        return version
    if verify and not is_verified:
        raise damaged(folder, f"it lacks {CHECKSUMS_FILE}, which {STATE_FILE} calls for")
    if version not in ("2", FORMAT):
        raise UsageError(f"{folder} has format {version:.20}; upgrade peergrad-optim for it")
    if verify:
        require_checksum(_weights_path(folder))
    return version


def _weights_path(folder: Path) -> Path:
    with reading(folder / STATE_FILE):
        lacks_base = read_metadata(folder / STATE_FILE).get("weights") == BASELESS_FILE
    return folder / (BASELESS_FILE if lacks_base else WEIGHTS_FILE)


def _read_format_1(folder: Path, *, verify: bool) -> dict[str, Any]:
    """It has no checksums, so it is checked against its `state_digest` and its tied copies."""
    with reading(path := folder / STATE_FILE):
        packed = without_values(base64.b64decode(read_metadata(path)["outline"]))
        stored = read_tensors(path)
        tensors = [stored[str(index)] for index in range(len(stored))]
        if list(map(layout_of, tensors)) != list(map(layout_of, packed.tensors)):
            raise ValueError("it does not hold the tensors that it describes")
        checkpoint = _unpack(PackedState(packed.outline, tensors))
        names, aliases = dict.fromkeys(checkpoint["weights"]), dict(checkpoint["aliases"])
    with reading(path := folder / WEIGHTS_FILE):
        model = read_tensors(path)
        if missing := [name for name in [*names, *aliases, *aliases.values()] if name not in model]:
            raise damaged(folder, f"{WEIGHTS_FILE} lacks {missing[0]!r}, which {STATE_FILE} names")
    weights = {name: model[name] for name in names}
    checkpoint = _require_checkpoint(checkpoint | {"weights": weights}, folder)
    if not verify:
        return checkpoint
    for alias, name in aliases.items():
        if digest_of_tree(model[alias]) != digest_of_tree(model[name]):
            raise damaged(folder, f"in {WEIGHTS_FILE}, the tied {alias!r} and {name!r} differ")
    with reading(folder / STATE_FILE):
        *_, is_edited = from_checkpoint(checkpoint, shares_moments=False)
    if is_edited:
        raise damaged(
            folder,
            f"{WEIGHTS_FILE} or {STATE_FILE} does not match the state's digest; if it was edited "
            "on purpose, load it with verify=False",
        )
    return checkpoint


def _unpack(packed: PackedState) -> dict[str, Any]:
    checkpoint = packed.unpack()
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint["peergrad_format"], int):
        raise ValueError("it holds no checkpoint")
    return checkpoint


def _require_checkpoint(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    try:
        return require_checkpoint(checkpoint)
    except UsageError:
        if checkpoint["peergrad_format"] > CHECKPOINT_FORMAT:
            raise
        cause = f"parts of {WEIGHTS_FILE} or {STATE_FILE} are missing or of the wrong type"
        raise damaged(folder, cause) from None


def _require_names(weights: dict[Any, Any], aliases: dict[Any, Any]) -> None:
    if not all(isinstance(each, str) for each in [*weights, *aliases, *aliases.values()]):
        raise UsageError("the checkpoint is damaged: a weight's name is not a string")
    if missing := [name for name in aliases.values() if name not in weights]:
        raise UsageError(f"the checkpoint's aliases name {missing[0]!r}, which its weights lack")
