"""Defines what each member says in a round besides its tensors, and how all agree on it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, Self

from peergrad.averaging import RoundResult
from peergrad.p2p import PeerId


@dataclass(frozen=True)
class RoundMetadata:
    """This is what one member says in a round besides its tensors."""

    used: Any = None
    """It is a mask of the parameters for which the member's batches gave a gradient."""
    settings: bytes | None = None
    """They are its learning rate and the like, on which the members vote."""
    weights_digest: bytes | None = None
    """Only some rounds have it, since it costs a pass over the weights."""
    report: Any = None
    """It comes from `Algorithm.report`."""
    fingerprint: Any = None
    """Peers notice by it that they compute the same batches."""

    def to_tree(self) -> Any:
        return [self.used, self.settings, self.weights_digest, self.report, self.fingerprint]

    @classmethod
    def of(cls, result: RoundResult, member: PeerId) -> Self:
        """Malformed metadata is blank. Every member reads the same, so they still agree."""
        match result.metadata.get(member):
            case [used, bytes(settings), bytes() | None as weights_digest, report, fingerprint]:
                return cls(used, settings, weights_digest, report, fingerprint)
        return cls()


def majority(
    result: RoundResult, question: Literal["settings", "weights_digest"]
) -> tuple[bytes | None, list[PeerId]]:
    """Returns the contributors' commonest answer, and who gave it. Samples or ids break ties."""
    voters: defaultdict[bytes | None, list[PeerId]] = defaultdict(list)
    for peer in sorted(result.weights):
        if (answer := getattr(RoundMetadata.of(result, peer), question)) is not None:
            voters[answer].append(peer)
    return max(
        voters.items(),
        key=lambda item: (len(item[1]), sum(result.weights[peer] for peer in item[1])),
        default=(None, []),
    )
