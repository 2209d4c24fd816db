"""Reads a tensor's bytes a piece at a time, wherever it is and however it is laid out."""

from typing import Any

import torch

from peergrad.averaging import Fence, PackedState, TensorSource, copy_to_host


class LiveTensor(TensorSource):
    """It copies only what is asked for, behind the kernels that `fence` has marked."""

    def __init__(self, tensor: torch.Tensor, fence: Fence) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        is_flat = tensor.is_contiguous()
        self._rows = tensor.detach().view(-1) if is_flat else tensor.detach().squeeze()
        # Only a plain copy needs no memory on the device, and so may pass the user's kernels.
        self._fenced = fence.aside if is_flat else fence.in_order

    def read(self, start: int, stop: int) -> memoryview:
        row_bytes = self.nbytes // len(self._rows)
        first, skipped = divmod(start, row_bytes)
        with self._fenced():
            rows = copy_to_host([self._rows[first : -(-stop // row_bytes)]])
        return bytes_of(rows[0])[skipped : skipped + stop - start]


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Returns the very memory of a contiguous tensor on the host."""
    return next(PackedState(b"", [tensor]).raw())


def without_copy(tensor: torch.Tensor, fence: Fence) -> Any:
    """Returns what a transfer can send with no whole copy."""
    is_plain = tensor.is_cpu and tensor.is_contiguous()
    return tensor.detach() if is_plain else LiveTensor(tensor, fence)
