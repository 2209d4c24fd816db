"""Takes integer fingerprints of tensors where they live. Every device gives the same ones.

A fingerprint has eight bytes for each block of a tensor's bytes, so a slice can be checked alone.
Each is a sum of the block's words times fixed odd numbers, which wraps, and so has no rounding.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np
import torch
import xxhash

from peergrad.optim._state._shards import local_part
from peergrad.optim._state._tree import as_real

BLOCK_BYTES = 2**15
SLICES = 16
_WORD_BYTES = 8
# A piece's temporary should stay in the CPU's cache, and be worth a kernel on any other device.
_CPU_PIECE_BYTES, _DEVICE_PIECE_BYTES = 2**20, 2**26


def fingerprints(
    tensors: Mapping[str, torch.Tensor], *, turn: int | None = None
) -> dict[str, bytes]:
    """With `turn`, it covers one slice of each. It waits once for each device."""
    sums: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
    places = {}
    ends: defaultdict[torch.device, int] = defaultdict(int)
    with torch.no_grad():
        for name, tensor in tensors.items():
            memory = _bytes_of(tensor)
            if turn is not None:
                start, stop = _slice(_count_blocks(memory), turn)
                memory = memory[start * BLOCK_BYTES : stop * BLOCK_BYTES]
            device, start = memory.device, ends[memory.device]
            sums[device] += _sum_blocks(memory)
            ends[device] += _count_blocks(memory) * _WORD_BYTES
            places[name] = device, slice(start, ends[device])
        data = {at: torch.cat(each).cpu().numpy().tobytes() for at, each in sums.items() if each}
    return {name: data.get(device, b"")[part] for name, (device, part) in places.items()}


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
    flags = (
        zip(each, torch.stack(list(each.values())).isfinite().tolist(), strict=True)
        for each in sums.values()
    )
    return {name for pairs in flags for name, is_finite in pairs if not is_finite}


def _slice(blocks: int, turn: int) -> tuple[int, int]:
    """Any `SLICES` turns in a row cover all the blocks, and each has at least one."""
    length = -(-blocks // SLICES)
    start = turn % -(-blocks // length) * length if blocks else 0
    return start, start + length


def _count_blocks(memory: torch.Tensor) -> int:
    return -(-memory.numel() // BLOCK_BYTES)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    values = local_part(tensor.detach()).resolve_conj().resolve_neg().contiguous()
    # `view` would keep the odd stride that a single element may have.
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def _sum_blocks(memory: torch.Tensor) -> Iterator[torch.Tensor]:
    size, multipliers = memory.numel(), _multipliers(memory.device)
    whole, step = (
        size - size % BLOCK_BYTES,
        _CPU_PIECE_BYTES if memory.is_cpu else _DEVICE_PIECE_BYTES,
    )
    for start in range(0, whole, step):
        words = _words_of(memory[start : min(start + step, whole)])
        yield _weighted_sums(words.view(-1, len(multipliers)), multipliers)
    if whole < size:
        words = _words_of(memory[whole:])
        yield _weighted_sums(words[None], multipliers[: words.numel()])


def _words_of(memory: torch.Tensor) -> torch.Tensor:
    padding = -memory.numel() % _WORD_BYTES
    if padding or memory.storage_offset() % _WORD_BYTES:
        memory = torch.cat([memory, memory.new_zeros(padding)])
    return memory.view(torch.int64)


def _weighted_sums(words: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    """The high half is added to the low, or two changes of sign would cancel as the sum wraps."""
    return words.bitwise_right_shift(32).add_(words).mul_(multipliers).sum(1)


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    random = np.frombuffer(hashlib.shake_128(b"peergrad").digest(BLOCK_BYTES), dtype="<i8")
    return torch.from_numpy(random | 1).to(device)
