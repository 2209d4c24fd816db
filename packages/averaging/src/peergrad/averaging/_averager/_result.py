"""A committed round tells each member who was in it, and what it cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from peergrad.averaging._allreduce._all_reduce import AllReduceResult
from peergrad.averaging._allreduce._costs import CostMeter
from peergrad.p2p import PeerId


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    """All who return the same `id` have equal results, and the same bytes in their tensors.

    The fields from `attempts` on are this peer's own, cover the whole call, and are not compared.
    """

    id: str
    weights: Mapping[PeerId, float]
    """The tensors now hold the mean over exactly these peers, with these weights."""
    metadata: Mapping[PeerId, Any]
    """It has what each member passed as `metadata`."""
    excluded: Mapping[PeerId, str]
    """It names the peers whose values were left out, and says why."""
    clipped: Mapping[PeerId, float]
    """With `clip`, it names the peers whose values were scaled down, and by what factor."""
    changed: tuple[int, ...] = ()
    """These are the indices of the buffers that were written, in order."""
    attachments: Mapping[PeerId, bytes] = field(default_factory=dict, repr=False)
    """It has what each contributor passed as `attachment`, unless that was empty."""
    attempts: int = field(compare=False)
    """The call tried this many rounds."""
    bytes_sent: int = field(compare=False)
    """It counts only tensor data, as does `bytes_received`."""
    bytes_received: int = field(compare=False)
    seconds: Mapping[str, float] = field(compare=False)
    """It has the time of each phase: `prepare`, `matchmaking`, `exchange`, `commit` and `apply`."""
    payloads: Mapping[int, Sequence[torch.Tensor]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """With `keep_payloads`, it has what the mean of each tensor with a lossy codec came from.

    That is one payload, or for a sparse codec one for each peer with a positive weight, in the
    order of their ids. `Codec.decode_mean` gives the very bits that the call wrote. With
    `EncodedTensors`, each other tensor has its mean itself here. All are on the CPU.
    """


def summarize(
    result: AllReduceResult, costs: CostMeter, payloads: Mapping[int, Sequence[torch.Tensor]]
) -> RoundResult:
    group, headers = result.group, result.headers
    skipped = {
        member: header.skip_reason for member, header in headers.items() if header.skip_reason
    }
    return RoundResult(
        id=group.id,
        weights={member: each.weight for member, each in headers.items() if not each.skip_reason},
        metadata=dict(group.metadata),
        excluded={**group.excluded, **skipped},
        clipped={member: factor for member, factor in result.factors.items() if factor < 1},
        changed=result.changed,
        attachments={peer: each.attachment for peer, each in headers.items() if each.attachment},
        attempts=costs.attempts,
        bytes_sent=costs.bytes_sent,
        bytes_received=costs.bytes_received,
        seconds=dict(costs.seconds),
        payloads=payloads,
    )
