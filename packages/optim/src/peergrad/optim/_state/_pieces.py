"""Tensors travel between ranks in *pieces*: many small ones together, or a large one alone."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch

from peergrad.averaging import copy_across

PIECE_BYTES = 2**24
# A tensor of any dtype can be viewed at a multiple of this.
_ALIGNMENT_BYTES = 16


def cut_into_pieces(sizes: Iterable[int]) -> list[range]:
    """Returns the positions in each piece, given the bytes of each tensor."""
    pieces: list[range] = []
    total = 0
    for position, size in enumerate(sizes):
        if pieces and total + size <= PIECE_BYTES:
            pieces[-1], total = range(pieces[-1].start, position + 1), total + size
        else:
            pieces.append(range(position, position + 1))
            total = size
    return pieces


class Bundle:
    """A bundle has the bytes of some tensors in one buffer, so that one collective carries them."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        """A single tensor that is on `device` already is its own buffer."""
        tensors = [each.detach() for each in tensors if each.numel()]
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        if len(tensors) == 1 and _is_flat_on(device, only := tensors[0]):
            # `view` would keep the odd stride that a single element may have.
            self.buffer = only.as_strided((only.numel(),), (1,)).view(torch.uint8)
            return
        sizes = (-(-each.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for each in tensors)
        *starts, end = accumulate(sizes, initial=0)
        self.buffer = torch.empty(end, dtype=torch.uint8, device=device)
        for start, each in zip(starts, tensors, strict=True):
            place = self.buffer[start : start + each.nbytes].view(each.dtype).view(each.shape)
            self._pairs.append((place, each))

    def pack(self) -> None:
        copy_across(self._pairs)

    def unpack(self) -> None:
        copy_across((tensor, place) for place, tensor in self._pairs)


def _is_flat_on(device: torch.device, tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.device == device and tensor.is_contiguous() and not is_lazy
