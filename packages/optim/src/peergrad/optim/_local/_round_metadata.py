"""Defines what each member says in a round besides its tensors, and how all agree on it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, Self

from peergrad.averaging import Group, RoundResult
from peergrad.optim._edits._vote import UNEDITED, EditVote, winning_edit
from peergrad.p2p import PeerId


@dataclass(frozen=True)
class RoundMetadata:
    """This is what one member says in a round besides its tensors."""

    used: Any = None
    """It is a mask of the parameters for which the member's batches gave a gradient."""
    settings: bytes | None = None
    """They are its learning rate and the like, on which the members vote."""
    weights_digest: bytes | None = None
    """Only some rounds have it, since realigning costs a download."""
    weights_sketch: bytes = b""
    report: Any = None
    """It comes from `Algorithm.report`."""
    fingerprint: Any = None
    """Peers notice by it that they compute the same batches."""
    edit: EditVote = UNEDITED
    hook_edits: bool = False
    """Its `on_step` changes the weights."""

    def to_tree(self) -> Any:
        votes = [self.settings, self.weights_digest, self.weights_sketch, self.edit.to_tree()]
        return [self.used, *votes, self.report, self.fingerprint, self.hook_edits]

    @classmethod
    def of(cls, result: RoundResult | Group, member: PeerId) -> Self:
        """Malformed metadata is blank. Every member reads the same, so they still agree."""
        match result.metadata.get(member):
            case [
                used,
                bytes() | None as settings,
                bytes() | None as digest,
                bytes(sketch),
                edit,
                report,
                mark,
                bool(hook),
            ]:
                vote = EditVote.from_tree(edit)
                return cls(used, settings, digest, sketch, report, mark, vote, hook)
        return cls()


class Voter:
    """This takes our vote on edits to each group of a step, and learns how it has gone."""

    def __init__(self, vote: EditVote, *, has_samples: bool) -> None:
        self.vote = vote
        self.is_outvoted = False
        """In the latest group, the run's weights were not ours, and so neither is its round."""
        self._has_samples = has_samples

    def reason_to_skip(self, group: Group) -> str | None:
        votes = {peer: RoundMetadata.of(group, peer).edit for peer in group.members}
        self.is_outvoted = not winning_edit(votes, group.weights).agrees_with(self.vote)
        is_left_out = self.is_outvoted and self._has_samples
        return "its weights differ from most peers'" if is_left_out else None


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
