"""What a committed round tells its members."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from peergrad.averaging._allreduce._all_reduce import Exchanged
from peergrad.averaging._averager._call import Costs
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
    """What each member passed as `metadata`."""
    excluded: Mapping[PeerId, str]
    """The peers whose values were left out, and why."""
    clipped: Mapping[PeerId, float]
    """With `clip`, the peers whose values were scaled down, and by what factor."""
    changed: tuple[int, ...] = ()
    """The indices of the buffers that were written, in order."""
    attempts: int = field(compare=False)
    """The call tried this many rounds."""
    bytes_sent: int = field(compare=False)
    """Of tensor data, as is `bytes_received`."""
    bytes_received: int = field(compare=False)
    seconds: Mapping[str, float] = field(compare=False)
    """By phase: `prepare`, `matchmaking`, `exchange`, `commit` and `apply`."""
    payloads: Mapping[int, Sequence[torch.Tensor]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """With `keep_payloads`, what the mean was decoded from, for each tensor with a lossy codec.

    That is one payload, or for a sparse codec one for each peer with a positive weight, in the
    order of their ids. `Codec.decode_mean` gives the very bits that the call wrote.
    """


def summarize(exchanged: Exchanged, costs: Costs, *, keep_payloads: bool) -> RoundResult:
    group, headers = exchanged.group, exchanged.headers
    excuses = {member: header.excuse for member, header in headers.items() if header.excuse}
    return RoundResult(
        id=group.id,
        weights={member: each.weight for member, each in headers.items() if not each.excuse},
        metadata=dict(group.metadata),
        excluded={**group.excluded, **excuses},
        clipped={member: factor for member, factor in exchanged.factors.items() if factor < 1},
        changed=exchanged.changed,
        attempts=costs.attempts,
        bytes_sent=costs.bytes_sent,
        bytes_received=costs.bytes_received,
        seconds=dict(costs.seconds),
        payloads=exchanged.payloads if keep_payloads else {},
    )
