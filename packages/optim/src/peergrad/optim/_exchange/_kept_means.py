"""Defines how a round keeps its means: those of each collective in turn, in one list on the host.

In the last collective, a mean with a lossy codec is kept as the payloads that travelled, one to a
row. So replaying a round costs no more traffic than taking part in it.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from peergrad.averaging import RoundResult, move
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim.strategy import RoundPlan


def keep(plan: RoundPlan, result: RoundResult) -> list[torch.Tensor]:
    """Returns what to keep of the last collective."""
    kept = []
    for position, spec in enumerate(plan.tensors):
        first, *others = result.payloads[position]
        if others:
            kept.append(torch.stack([first, *others]))
        else:
            kept.append(first[None] if spec.is_lossy else first)
    return kept


def restore(
    plan: RoundPlan,
    kept: Sequence[torch.Tensor],
    weights: Sequence[float],
    device_of: Callable[[int], torch.device],
) -> tuple[list[list[torch.Tensor]], Sequence[torch.Tensor]]:
    """Returns the means of the earlier collectives, and those of the last, which it decodes later.

    `weights` are the contributors', in the order of their ids.
    """
    count = sum(map(len, plan.earlier))
    rest = iter(kept[:count])
    earlier = [[next(rest) for _ in specs] for specs in plan.earlier]

    def decode(position: int) -> torch.Tensor:
        spec, mean = plan.tensors[position], kept[count + position]
        device = torch.device("cpu") if spec.like is None else device_of(spec.like)
        if not spec.is_lossy:
            return move(mean, device)
        of_rows = weights if spec.codec.is_sparse else [1.0]
        return spec.codec.decode_mean(list(mean), of_rows, spec.shape, spec.dtype, device=device)

    return earlier, LazyTensors(len(plan.tensors), decode)


def kept_forms(plan: RoundPlan, contributors: int) -> Iterator[tuple[torch.dtype, tuple[int, ...]]]:
    """Yields the dtype and the shape of each tensor that is kept."""
    yield from ((spec.dtype, spec.shape) for specs in plan.earlier for spec in specs)
    for spec in plan.tensors:
        if spec.is_lossy:
            rows = contributors if spec.codec.is_sparse else 1
            yield torch.uint8, (rows, spec.codec.payload_bytes(spec.shape, spec.dtype))
        else:
            yield spec.dtype, spec.shape
