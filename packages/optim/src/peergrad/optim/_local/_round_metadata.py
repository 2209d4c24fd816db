"""What each member says in a round besides its tensors, and how all settle on one answer."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, Self

from peergrad.averaging import RoundResult
from peergrad.p2p import PeerId


@dataclass(frozen=True)
class RoundMetadata:
    note: Any = None
    """The strategy's."""
    settings: bytes | None = None
    weights_digest: bytes | None = None
    """Only in some rounds, since it costs a pass over the weights."""
    report: Any = None
    """The strategy's too. Unlike the note, it is written after any pending step."""
    fingerprint: Any = None
    """Peers notice by it that they compute the same batches."""

    def to_tree(self) -> Any:
        return [self.note, self.settings, self.weights_digest, self.report, self.fingerprint]

    @classmethod
    def of(cls, result: RoundResult, member: PeerId) -> Self:
        """A malformed ballot is blank. Every member reads the same ones, so they still agree."""
        match result.metadata.get(member):
            case [note, bytes(settings), bytes() | None as weights_digest, report, fingerprint]:
                return cls(note, settings, weights_digest, report, fingerprint)
        return cls()


def majority(
    result: RoundResult, question: Literal["settings", "weights_digest"]
) -> tuple[bytes | None, list[PeerId]]:
    """The contributors' commonest answer, and who gave it. Samples break a tie, and then ids."""
    voters: defaultdict[bytes | None, list[PeerId]] = defaultdict(list)
    for peer in sorted(result.weights):
        if (answer := getattr(RoundMetadata.of(result, peer), question)) is not None:
            voters[answer].append(peer)
    return max(
        voters.items(),
        key=lambda item: (len(item[1]), sum(result.weights[peer] for peer in item[1])),
        default=(None, []),
    )
