"""Takes integer fingerprints of tensors where they live. Every device gives the same ones.

A fingerprint has eight bytes for each block of a tensor's bytes, so a slice can be checked alone.
Each is a sum of the block's words times fixed odd numbers, which wraps, and so has no rounding.
Checkpoints name weights by them, so their definition is part of a stored format.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
import xxhash

from peergrad.averaging import Device, copy_to_host
from peergrad.optim._state._shards import local_part
from peergrad.optim._state._tree import as_real

BLOCK_BYTES = 2**15
SLICES = 16
_WORD_BYTES = 8
# A piece should stay in the CPU's cache, and be worth a kernel on any other device.
_CPU_PIECE_BYTES, _DEVICE_PIECE_BYTES = 2**20, 2**24


@torch.no_grad()
def fingerprints(
    tensors: Mapping[str, torch.Tensor], *, turn: int | None = None
) -> dict[str, bytes]:
    """With `turn`, it covers one slice of each. It waits once for each device."""
    by_device: defaultdict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        values = local_part(tensor.detach())
        by_device[values.device][name] = values
    found: dict[str, bytes] = {}
    for device, values_by_name in by_device.items():
        found |= _fingerprints_on(device, values_by_name, turn)
    return {name: found[name] for name in tensors}


def fingerprint_of_part(part: torch.Tensor, start: int, total: int) -> bytes:
    """Returns that of `total` bytes, which are zero but for those of `part` from `start` on.

    The fingerprints of a tensor's parts add up to its own, as vectors of int64.
    """
    memory, (skipped, lead) = _bytes_of(part), divmod(start, BLOCK_BYTES)
    cut = -start % BLOCK_BYTES
    pieces = {"head": torch.cat([memory.new_zeros(lead), memory[:cut]]), "rest": memory[cut:]}
    found = b"".join([bytes(skipped * _WORD_BYTES), *fingerprints(pieces).values()])
    return found.ljust(-(-total // BLOCK_BYTES) * _WORD_BYTES, b"\0")


def slice_of(fingerprint: bytes, turn: int) -> bytes:
    """Returns what `fingerprints` gives for this turn, if the tensor has not changed."""
    start, stop = _slice(len(fingerprint) // _WORD_BYTES, turn)
    return fingerprint[start * _WORD_BYTES : stop * _WORD_BYTES]


def abridge(*parts: bytes) -> bytes:
    return xxhash.xxh3_64_digest(b"".join(parts))


@torch.no_grad()
def not_finite(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Goes by their sums, which takes one pass, and waits once for each device."""
    sums: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if (values := as_real(local_part(tensor))).is_floating_point() and values.itemsize > 1:
            dtype = torch.float32 if values.dtype == torch.float16 else None
            sums.setdefault(values.device, {})[name] = values.sum(dtype=dtype)
    flags = (zip(each, _finite_flags(list(each.values())), strict=True) for each in sums.values())
    return {name for pairs in flags for name, is_finite in pairs if not is_finite}


def _finite_flags(sums: list[torch.Tensor]) -> list[bool]:
    return copy_to_host([torch.stack(sums)])[0].isfinite().tolist()


def _slice(blocks: int, turn: int) -> tuple[int, int]:
    """Any `SLICES` turns in a row cover all the blocks, and each has at least one."""
    length = -(-blocks // SLICES)
    start = turn % -(-blocks // length) * length if blocks else 0
    return start, start + length


def _fingerprints_on(
    device: torch.device, tensors: Mapping[str, torch.Tensor], turn: int | None
) -> dict[str, bytes]:
    spans = {}
    for name, tensor in tensors.items():
        count = -(-tensor.nbytes // BLOCK_BYTES)
        spans[name] = range(count)[slice(None) if turn is None else slice(*_slice(count, turn))]
    # Small results among large temporaries would fragment the heap by as much as the model takes.
    sums = torch.empty(sum(map(len, spans.values())), dtype=torch.int64, device=device)
    piece_bytes = _CPU_PIECE_BYTES if Device.of(device).is_cpu else _DEVICE_PIECE_BYTES
    blocks = min(piece_bytes // BLOCK_BYTES, max(map(len, spans.values())))
    scratch, start, places = sums.new_empty(blocks, BLOCK_BYTES // _WORD_BYTES), 0, {}
    for name, span in spans.items():
        memory = _bytes_of(tensors[name])[span.start * BLOCK_BYTES : span.stop * BLOCK_BYTES]
        _sum_blocks(memory, scratch, out=sums[start : start + len(span)])
        places[name], start = slice(start, start + len(span)), start + len(span)
    values = copy_to_host([sums])[0].numpy()
    return {name: values[place].tobytes() for name, place in places.items()}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.resolve_conj().resolve_neg().contiguous()
    # `view` would keep the odd stride that a single element may have.
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def _sum_blocks(memory: torch.Tensor, scratch: torch.Tensor, *, out: torch.Tensor) -> None:
    (whole, rest), (step, width) = divmod(memory.numel(), BLOCK_BYTES), scratch.shape
    for start in range(0, whole, step or 1):
        stop = min(start + step, whole)
        words = _words_of(memory[start * BLOCK_BYTES : stop * BLOCK_BYTES]).view(-1, width)
        _sum_rows(words, scratch[: stop - start], out=out[start:stop])
    if rest:
        words = _words_of(memory[-rest:])[None]
        _sum_rows(words, scratch[:1, : words.numel()], out=out[whole:])


def _words_of(memory: torch.Tensor) -> torch.Tensor:
    padding = -memory.numel() % _WORD_BYTES
    if padding or memory.storage_offset() % _WORD_BYTES:
        memory = torch.cat([memory, memory.new_zeros(padding)])
    return memory.view(torch.int64)


def _sum_rows(words: torch.Tensor, scratch: torch.Tensor, *, out: torch.Tensor) -> None:
    """The high half is added to the low, or two changes of sign would cancel as the sum wraps."""
    torch.bitwise_right_shift(words, 32, out=scratch).add_(words)
    torch.sum(scratch.mul_(_multipliers(words.device)[: words.shape[1]]), 1, out=out)


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    random = np.frombuffer(hashlib.shake_128(b"peergrad").digest(BLOCK_BYTES), dtype="<i8")
    return torch.from_numpy(random | 1).to(device)
