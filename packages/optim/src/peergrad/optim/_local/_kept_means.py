"""Defines how a round keeps its means: those of each collective in turn, in one list.

In the last collective, a mean with a lossy codec is kept as the payloads that travelled, one to a
row. So replaying a round costs no more traffic than taking part in it.
"""

from collections.abc import Iterator, Sequence

import torch

from peergrad.averaging import RoundResult
from peergrad.optim._strategy._algorithm import RoundPlan


def keep(tensors: Sequence[torch.Tensor], result: RoundResult) -> list[torch.Tensor]:
    """Returns what to keep of the last collective, whose means `tensors` hold."""
    kept = []
    for index, tensor in enumerate(tensors):
        match result.payloads.get(index):
            case None:
                kept.append(tensor)
            case [payload]:
                kept.append(payload[None])
            case payloads:
                kept.append(torch.stack(list(payloads)))
    return kept


def restore(
    plan: RoundPlan, kept: Sequence[torch.Tensor], weights: Sequence[float]
) -> tuple[list[list[torch.Tensor]], list[torch.Tensor]]:
    """Returns the means of the earlier collectives, and those of the last.

    `weights` are the contributors', in the order of their ids.
    """
    rest = iter(kept)
    earlier = [[next(rest) for _ in specs] for specs in plan.earlier]
    means = []
    for spec, each in zip(plan.tensors, rest, strict=True):
        if spec.is_lossy:
            of_rows = weights if spec.codec.is_sparse else [1.0]
            each = spec.codec.decode_mean(list(each), of_rows, spec.shape, spec.dtype)
        means.append(each)
    return earlier, means


def kept_forms(plan: RoundPlan, contributors: int) -> Iterator[tuple[torch.dtype, tuple[int, ...]]]:
    """Yields the dtype and the shape of each tensor that is kept."""
    yield from ((spec.dtype, spec.shape) for specs in plan.earlier for spec in specs)
    for spec in plan.tensors:
        if spec.is_lossy:
            rows = contributors if spec.codec.is_sparse else 1
            yield torch.uint8, (rows, spec.codec.payload_bytes(spec.shape, spec.dtype))
        else:
            yield spec.dtype, spec.shape
