"""Defines what each member says in a round besides its tensors, and how all agree on it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, Self

from peergrad.averaging import Group, RoundResult
from peergrad.optim._edits._vote import UNEDITED, EditVote, winning_edit
from peergrad.optim._ledger._ledger import Proposal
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
    proposal: Any = None
    """It is the tree of a `Proposal`, which only `proposals_in` has reason to parse."""

    def to_tree(self) -> Any:
        votes = [self.settings, self.weights_digest, self.weights_sketch, self.edit.to_tree()]
        return [self.used, *votes, self.report, self.fingerprint, self.hook_edits, self.proposal]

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
                proposal,
            ]:
                vote = EditVote.from_tree(edit)
                return cls(used, settings, digest, sketch, report, mark, vote, hook, proposal)
        return cls()


class Voter:
    """This decides in each group of a step whether our samples count, and learns how it went."""

    def __init__(self, vote: EditVote, *, has_samples: bool) -> None:
        self.vote = vote
        self.is_outvoted = False
        """In the latest group, the run's weights were not ours, and so neither is its round."""
        self.group: Group | None = None
        """This is the latest group."""
        self.veto: str | None = None
        """For this reason, our samples must count in no group."""
        self.counts_at_end = True
        """With False, a round in which a member ends the run takes no step."""
        self._has_samples = has_samples

    def reason_to_skip(self, group: Group) -> str | None:
        self.group, metadata = group, {p: RoundMetadata.of(group, p) for p in group.members}
        votes = {peer: each.edit for peer, each in metadata.items()}
        self.is_outvoted = not winning_edit(votes, group.weights).agrees_with(self.vote)
        if not self._has_samples:
            return None
        if self.is_outvoted:
            return "its weights differ from most peers'"
        if not self.counts_at_end and any(each.ends_run for each in proposals_in(group).values()):
            return "the run has been ended"
        return self.veto


def proposals_in(result: RoundResult | Group) -> dict[str, Proposal]:
    """They go by the members' ids as text, as in the ledger."""
    trees = {peer: RoundMetadata.of(result, peer).proposal for peer in result.metadata}
    return {str(peer): Proposal.from_tree(tree) for peer, tree in trees.items()}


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
