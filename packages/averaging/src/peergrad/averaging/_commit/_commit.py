"""The commit of one round is a state machine with no I/O.

Each member REPORTs a digest to the leader once it holds the whole result. When all digests are in
and equal, the leader PROPOSEs; a member that accepts has committed, and its answer lets the leader
commit too. A member that has not reported, or a leader that has not proposed, knows that the round
cannot commit without it, so it may VETO at any time.

A member that has reported is in doubt, and follows a coordinator: the leader at first, and on
losing that, the next member in order. A new coordinator QUERYs the members after it, which from
then on ignore its predecessors. It adopts the most recent verdict among the answers, or aborts if
there is none. A member that loses its coordinator ASKs the next one, in case that still has it.

So members that nobody has declared lost reach the same verdict. Links must keep order, and report
a loss whenever a message may have been dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from peergrad.averaging._commit._wire_pb2 import CommitMessage
from peergrad.averaging._group._group import MAX_REASON_CHARACTERS
from peergrad.p2p import PeerId

_QUESTIONS = (CommitMessage.REPORT, CommitMessage.PROPOSE, CommitMessage.ASK, CommitMessage.QUERY)


@dataclass(frozen=True, kw_only=True)
class RoundVerdict:
    """Says how a round ended."""

    committed: bool
    reason: str = ""
    culprit: PeerId | None = None
    """This member is alive but broken, and is to be left out of the next attempt."""
    decided_by: int = 0
    """It is the position in the group of the coordinator that decided."""


class Commit:
    """Plays one member's part. Its `verdict` is set once, and never changes."""

    def __init__(
        self,
        round_id: str,
        members: Sequence[PeerId],
        us: PeerId,
        send: Callable[[PeerId, CommitMessage], None],
    ) -> None:
        assert us in members
        self._round_id = round_id
        self._members = tuple(members)
        self._us = us
        self._send_message = send
        self._coordinator = self._members[0]
        self._digests: dict[PeerId, bytes] = {}
        self._proposed = False
        self._answers: dict[PeerId, RoundVerdict | None] = {}
        self._awaiting_verdict: list[PeerId] = []
        self._lost: list[PeerId] = []
        self.verdict: RoundVerdict | None = None

    @property
    def in_doubt(self) -> bool:
        """It holds while the round is undecided, and we can no longer stop it."""
        is_bound = self._proposed if self._leading else self._us in self._digests
        return is_bound and self.verdict is None

    @property
    def may_take_effect(self) -> bool:
        return self.verdict.committed if self.verdict else self.in_doubt

    @property
    def awaited(self) -> list[PeerId]:
        """The verdict waits for a message from these members, once we have finished."""
        if self._leading:
            return [each for each in self._others() if self._proposed or each not in self._digests]
        if self._coordinator != self._us:
            return [self._coordinator]
        return [each for each in self._successors() if each not in self._answers]

    def finish(self, digest: bytes) -> None:
        """Notes that we hold the whole result."""
        if self.verdict is None:
            self._digests[self._us] = digest
            if self._leading:
                self._propose_if_complete()
            else:
                self._send(self._members[0], CommitMessage.REPORT, digest=digest)

    def veto(self, reason: str, culprit: PeerId | None = None) -> None:
        """Aborts the round, unless it is too late for that."""
        if self.verdict is None and not self.in_doubt:
            self.verdict = RoundVerdict(committed=False, reason=reason, culprit=culprit)
            for member in self._others():
                self._send_verdict(member, CommitMessage.VETO)

    def lose(self, peer: PeerId) -> None:
        """Notes that the link to `peer` went down. For this round, it stays down."""
        if self.verdict is not None or peer not in self._members or peer in self._lost:
            return
        self._lost.append(peer)
        if not self.in_doubt:
            self.veto(f"{self._us} lost its link to {peer}")
        elif self._leading:
            if not self._others():
                self._decide(
                    RoundVerdict(committed=False, reason="no member acknowledged the commit")
                )
        elif peer == self._coordinator:
            self._follow_successor()
        else:
            self._resolve()

    def receive(self, sender: PeerId, message: CommitMessage) -> None:
        assert sender != self._us
        if sender not in self._members:
            return
        match message.kind:
            case kind if self.verdict:
                if kind in _QUESTIONS:
                    self._send_verdict(sender)
            case CommitMessage.VETO:
                if self._leading:  # The veto may not reach everyone by itself.
                    self._awaiting_verdict += self._others()
                self._decide(replace(self._parse_verdict(message), committed=False))
            case CommitMessage.REPORT if self._leading and not self._proposed:
                self._digests[sender] = message.digest
                self._propose_if_complete()
            case CommitMessage.ASK:
                self._awaiting_verdict.append(sender)
            case _ if not self.in_doubt:
                self.veto(f"{sender} moved to a verdict before {self._us} had finished")
            case CommitMessage.PROPOSE if sender == self._members[0]:
                self._awaiting_verdict.append(sender)
                if sender == self._coordinator:
                    self._decide(RoundVerdict(committed=True))
            case CommitMessage.QUERY:
                self._send(sender, CommitMessage.UNDECIDED)
                if (
                    self._position(self._coordinator)
                    < self._position(sender)
                    < self._position(self._us)
                ):
                    self._coordinator = sender
                    if sender in self._lost:
                        self._follow_successor()
            case CommitMessage.UNDECIDED:
                self._answers.setdefault(sender, None)
                self._resolve()
            case CommitMessage.VERDICT:
                self._answers[sender] = self._parse_verdict(message)
                self._resolve()

    def repeat_veto(self, peer: PeerId) -> None:
        """Tells a late member of an abort before our report, which it may have missed."""
        if self.verdict is not None and self._us not in self._digests and peer in self._members:
            self._send_verdict(peer, CommitMessage.VETO)

    def pass_on_commit(self) -> None:
        """Passes a commit on before we leave, since we may be the only one who knows of it."""
        if self.verdict is not None and self.verdict.committed:
            for member in self._others():
                self._send_verdict(member)

    @property
    def _leading(self) -> bool:
        return self._us == self._members[0]

    def _position(self, member: PeerId) -> int:
        return self._members.index(member)

    def _others(self) -> list[PeerId]:
        return [each for each in self._members if each != self._us and each not in self._lost]

    def _successors(self) -> list[PeerId]:
        return [
            each for each in self._members[self._position(self._us) + 1 :] if each not in self._lost
        ]

    def _propose_if_complete(self) -> None:
        assert self._leading
        if len(self._digests) < len(self._members):
            return
        if len(set(self._digests.values())) > 1:
            self.veto("the members ended with different results")
        elif len(self._members) == 1:
            self._decide(RoundVerdict(committed=True))
        else:
            self._proposed = True
            for member in self._others():
                self._send(member, CommitMessage.PROPOSE)

    def _follow_successor(self) -> None:
        assert self.in_doubt
        assert self._position(self._coordinator) < self._position(self._us)
        later = self._members[self._position(self._coordinator) :]
        self._coordinator = next(
            each for each in later if each not in self._lost or self._answers.get(each)
        )
        if self._coordinator == self._us:
            for member in self._successors():
                self._send(member, CommitMessage.QUERY)
                self._awaiting_verdict.append(member)
        else:
            self._send(self._coordinator, CommitMessage.ASK)
        self._resolve()

    def _resolve(self) -> None:
        """Decides, if the answers so far allow it."""
        verdicts = [verdict for verdict in self._answers.values() if verdict]
        if self._leading:
            if verdicts:
                self._decide(verdicts[0])
        elif self._coordinator != self._us:
            if verdict := self._answers.get(self._coordinator):
                self._decide(verdict)
        elif all(member in self._answers for member in self._successors()):
            nothing = RoundVerdict(
                committed=False, reason="the leader was lost before it committed"
            )
            latest = max(verdicts, key=lambda verdict: verdict.decided_by, default=nothing)
            self._decide(replace(latest, decided_by=self._position(self._us)))

    def _decide(self, verdict: RoundVerdict) -> None:
        assert self.verdict is None, "a verdict is final"
        assert not verdict.committed or self._us in self._digests, "we lack the result"
        self.verdict = verdict
        for member in dict.fromkeys(self._awaiting_verdict):
            self._send_verdict(member)

    def _parse_verdict(self, message: CommitMessage) -> RoundVerdict:
        return RoundVerdict(
            committed=message.committed,
            reason=message.reason[:MAX_REASON_CHARACTERS],
            culprit=next((each for each in self._members if bytes(each) == message.culprit), None),
            decided_by=message.decided_by,
        )

    def _send_verdict(self, to: PeerId, kind: CommitMessage.Kind = CommitMessage.VERDICT) -> None:
        assert self.verdict is not None
        self._send_message(
            to,
            CommitMessage(
                round_id=self._round_id,
                kind=kind,
                committed=self.verdict.committed,
                decided_by=self.verdict.decided_by,
                reason=self.verdict.reason,
                culprit=bytes(self.verdict.culprit or b""),
            ),
        )

    def _send(self, to: PeerId, kind: CommitMessage.Kind, *, digest: bytes = b"") -> None:
        self._send_message(to, CommitMessage(round_id=self._round_id, kind=kind, digest=digest))
