"""Records are rows of bytes, with their fields side by side."""

import torch


def join(*fields: torch.Tensor) -> torch.Tensor:
    """Each field is `[n, width]`, of any dtype."""
    return torch.cat([_repack(field).view(torch.uint8) for field in fields], dim=1)


def field(records: torch.Tensor, start: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns a copy of `width` values of each record, from its byte `start`."""
    return _repack(records[:, start : start + width * dtype.itemsize], copy=True).view(dtype)


def borrow_field(records: torch.Tensor, start: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns a `field` only for reading, which saves the copy if the bytes are aligned."""
    place = records[:, start : start + width * dtype.itemsize]
    return place.view(dtype) if _is_aligned(place, dtype) else field(records, start, width, dtype)


def set_field(records: torch.Tensor, start: int, values: torch.Tensor, dtype: torch.dtype) -> None:
    """Writes a row of `values` into each record, as `dtype`, from its byte `start`."""
    place = records[:, start : start + values.shape[1] * dtype.itemsize]
    if _is_aligned(place, dtype):
        place.view(dtype).copy_(values)
    else:
        place.copy_(_repack(values.to(dtype)).view(torch.uint8))


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Turns rows of integers under `2**bits` into rows of bytes, lowest bit first."""
    flags = _to_flags(codes, bits)
    return _from_flags(torch.nn.functional.pad(flags, (0, -flags.shape[1] % 8)), 8).to(torch.uint8)


def unpack_bits(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Reverses `pack_bits`, and returns int64."""
    return _from_flags(_to_flags(packed, 8)[:, : count * bits], bits)


def _to_flags(rows: torch.Tensor, bits: int) -> torch.Tensor:
    return (rows[..., None] >> _positions(bits, rows)).bitwise_and_(1).flatten(1)


def _from_flags(flags: torch.Tensor, bits: int) -> torch.Tensor:
    return (flags.reshape(len(flags), -1, bits) << _positions(bits, flags)).sum(2)


def _positions(count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _is_aligned(rows: torch.Tensor, dtype: torch.dtype) -> bool:
    offsets = rows.data_ptr(), int(rows.storage_offset()), rows.stride(0)
    return rows.stride(1) == 1 and not any(offset % dtype.itemsize for offset in offsets)


def _repack(rows: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
    """A view as another dtype needs exact strides and alignment, even for a single row."""
    if not copy and rows.stride() == (rows.shape[1], 1):
        return rows
    return rows.new_empty(rows.shape).copy_(rows)
