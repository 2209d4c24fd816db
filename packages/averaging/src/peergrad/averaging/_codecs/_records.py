"""Records as rows of bytes, with fields side by side."""

import torch


def join(*fields: torch.Tensor) -> torch.Tensor:
    """Each field is `[n, width]`, of any dtype."""
    return torch.cat([_repack(field).view(torch.uint8) for field in fields], dim=1)


def field(records: torch.Tensor, start: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """`width` values of each record, from its byte `start`."""
    return _repack(records[:, start : start + width * dtype.itemsize], copy=True).view(dtype)


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Rows of integers under `2**bits`, to rows of bytes, lowest bit first."""
    flags = _to_flags(codes, bits)
    return _from_flags(torch.nn.functional.pad(flags, (0, -flags.shape[1] % 8)), 8).to(torch.uint8)


def unpack_bits(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The reverse, as int64."""
    return _from_flags(_to_flags(packed, 8)[:, : count * bits], bits)


def _to_flags(rows: torch.Tensor, bits: int) -> torch.Tensor:
    return (rows[..., None] >> _positions(bits, rows)).bitwise_and_(1).flatten(1)


def _from_flags(flags: torch.Tensor, bits: int) -> torch.Tensor:
    return (flags.reshape(len(flags), -1, bits) << _positions(bits, flags)).sum(2)


def _positions(count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _repack(rows: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
    """A view as another dtype needs exact strides and alignment, even for a single row."""
    if not copy and rows.stride() == (rows.shape[1], 1):
        return rows
    return rows.new_empty(rows.shape).copy_(rows)
