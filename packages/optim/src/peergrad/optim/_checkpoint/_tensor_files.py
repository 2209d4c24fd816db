"""Writes and reads safetensors files, with tensors of any layout and device."""

import contextlib
import errno
import functools
import os
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file

from peergrad.averaging import PackedState, move
from peergrad.optim._state._tree import UNLIMITED_BYTES
from peergrad.utils import flush_to_disk

# The pages that have been read count as our memory until the file is closed.
_MAPPED_BYTES = 2**24
_MAX_OPENINGS = 32


def has_stock_form(value: object) -> bool:
    """Tells whether it is a tensor that the installed safetensors can hold as it is."""
    return isinstance(value, torch.Tensor) and _is_supported(value.dtype, is_scalar=not value.dim())


def _to_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a vector of uint8, which any version of safetensors can hold."""
    # `view` would keep the odd stride that a single element may have.
    return _dense_on_cpu(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _from_bytes(data: torch.Tensor, *, like: torch.Tensor) -> torch.Tensor:
    if (data.dtype, data.shape) != (torch.uint8, (like.nbytes,)):
        raise ValueError("a tensor has the wrong size")
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    return data.view(like.dtype).view(like.shape)


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]
) -> None:
    own: dict[str, torch.Tensor] = {}
    storages: set[int] = set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory.
        tensor = _dense_on_cpu(tensor)
        is_shared = (storage := tensor.untyped_storage().data_ptr()) in storages
        own[name] = tensor.clone() if is_shared else tensor
        storages.add(storage)
    save_file(own, path, metadata)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Returns copies, since the monitor may delete the file that they are mapped from."""
    with safe_open(path, framework="pt") as file:
        names = deque(file.keys())
    tensors = {}
    # Each opening parses the header, which for very many tensors takes longer than reading them.
    batch_bytes = max(_MAPPED_BYTES, path.stat().st_size // _MAX_OPENINGS)
    while names:
        with safe_open(path, framework="pt") as file:
            room = batch_bytes
            while names and room > 0:
                name = names.popleft()
                tensors[name] = file.get_tensor(name).clone()
                room -= tensors[name].nbytes
    return tensors


def read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, framework="pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
        return tensor.clone()


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, framework="pt") as file:
        return file.metadata() or {}


def write_packed(path: Path, packed: PackedState, metadata: dict[str, str]) -> None:
    tensors = {str(index): _to_bytes(each) for index, each in enumerate(packed.tensors)}
    # It is no part of the metadata, since safetensors limits the size of a header.
    tensors["outline"] = torch.frombuffer(bytearray(packed.outline), dtype=torch.uint8)
    write_tensors(path, tensors, metadata)


def read_packed(path: Path) -> PackedState:
    stored = read_tensors(path)
    packed = without_values(stored["outline"].numpy().tobytes())
    tensors = [_from_bytes(stored[str(i)], like=each) for i, each in enumerate(packed.tensors)]
    return PackedState(packed.outline, tensors)


def without_values(outline: bytes) -> PackedState:
    return PackedState.empty(outline, device="meta", max_bytes=UNLIMITED_BYTES)


def flush_file(path: Path) -> None:
    with path.open("rb+") as file:
        flush_to_disk(file.fileno())


def flush_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot flush a folder.
                raise
        finally:
            os.close(descriptor)


def _dense_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    on_cpu = move(tensor.detach().to_dense(), torch.device("cpu"))
    return on_cpu.resolve_conj().resolve_neg().contiguous()


@functools.cache
def _is_supported(dtype: torch.dtype, *, is_scalar: bool) -> bool:
    """Each version has its own dtypes, and one that packs several values needs a dimension."""
    try:
        save({"probe": torch.empty(() if is_scalar else (1,), dtype=dtype, device="cpu")})
    except (KeyError, SafetensorError):
        return False
    return True
