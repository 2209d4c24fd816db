"""Measures a norm so that every device, and any number of threads, gives the same bits."""

import math
from collections import defaultdict

import torch

from peergrad.averaging._tensors._bus import copy_to_host
from peergrad.averaging._tensors._device import Device

# A row's squares are whole multiples of its largest over this, so their sum fits in 63 bits.
_ROW_VALUES, _UNIT = 2**16, 2.0**46


class ExactNorm:
    """Takes finite tensors as one vector. It sums integers, so it needs no float64 on the device.

    Its relative error is under 2**-22, and nothing overflows before the result does.
    """

    def __init__(self) -> None:
        self._rows: defaultdict[object, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        """It has each row's peak and its sum, by their device and dtype."""

    @torch.no_grad()
    def add(self, tensor: torch.Tensor) -> None:
        """It does not wait for the device."""
        flat, dtype = tensor.reshape(-1), torch.promote_types(tensor.dtype, torch.float32)
        whole = len(flat) - len(flat) % _ROW_VALUES
        step = max(Device.of(flat.device).piece_values // 2 // _ROW_VALUES, 1)
        for rows in *torch.split(flat[:whole].view(-1, _ROW_VALUES), step), flat[whole:][None]:
            if rows.numel():
                parts = rows.abs().to(dtype)
                peaks = parts.amax(1)
                parts.div_(torch.where(peaks > 0, peaks, 1)[:, None])
                sums = parts.mul_(parts).mul_(_UNIT).long().sum(1)
                self._rows[flat.device, dtype].append((peaks, sums))

    def read(self) -> float:
        columns = [torch.cat(c) for rows in self._rows.values() for c in zip(*rows, strict=True)]
        read = [each.tolist() for each in copy_to_host(columns)]
        rows = [r for i in range(0, len(read), 2) for r in zip(*read[i : i + 2], strict=True)]
        largest = max((peak for peak, _ in rows), default=0.0) or 1.0
        # `fsum` is exact, so the order of the rows does not matter.
        squares = (peak / largest * (peak / largest) * total for peak, total in rows)
        return float(largest * math.sqrt(math.fsum(squares) / _UNIT))
