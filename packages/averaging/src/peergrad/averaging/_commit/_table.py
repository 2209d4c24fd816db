"""An averager keeps the commits that are under way, and answers for its recent verdicts."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from peergrad.averaging._commit._commit import Commit, RoundVerdict
from peergrad.averaging._commit._wire_pb2 import CommitMessage
from peergrad.averaging._group._group import Group
from peergrad.p2p import PeerId
from peergrad.utils import Clock, ExpiringStore, ThreadOwner


@dataclass(frozen=True, kw_only=True)
class CommitLimits:
    """These bound the memory of decided rounds."""

    max_remembered_rounds: int = 128
    remembered_seconds: float = 600.0
    """A member in doubt asks within seconds of losing its coordinator."""


class CommitTable:
    """Drives each `Commit` to its verdict, also after the call that began it has ended."""

    def __init__(
        self,
        us: PeerId,
        clock: Clock,
        limits: CommitLimits,
        *,
        send: Callable[[PeerId, CommitMessage], None],
        on_decided: Callable[[str], None],
    ) -> None:
        """`on_decided` hears of each round that is over, including one that we never began."""
        self._us = us
        self._limits = limits
        self._owner = ThreadOwner()
        self._send = send
        self._on_decided = on_decided
        self._open: dict[str, tuple[Commit, asyncio.Future[RoundVerdict]]] = {}
        self._decided: ExpiringStore[str, Commit] = ExpiringStore(
            max_size=limits.max_remembered_rounds, clock=clock
        )
        self._latest: Commit | None = None
        # These rounds failed before we heard of them. Each has the message that told us.
        self._aborted_unseen: ExpiringStore[str, tuple[PeerId, CommitMessage]] = ExpiringStore(
            max_size=limits.max_remembered_rounds, clock=clock
        )

    def begin(self, group: Group) -> None:
        """Opens the commit of the group's round, unless that has been done."""
        assert self._owner.is_current()
        if group.id in self._open or group.id in self._decided:
            return
        commit = Commit(group.id, group.members, self._us, self._send)
        self._open[group.id] = commit, asyncio.get_running_loop().create_future()
        if early := self._aborted_unseen.pop(group.id):
            self.receive(*early)

    @property
    def has_undecided(self) -> bool:
        return bool(self._open)

    def commit_of(self, round_id: str) -> Commit | None:
        return self._open[round_id][0] if round_id in self._open else self._decided.get(round_id)

    def is_known(self, round_id: str) -> bool:
        return self.commit_of(round_id) is not None

    def is_over(self, round_id: str) -> bool:
        return round_id in self._decided or round_id in self._aborted_unseen

    async def verdict(self, round_id: str) -> RoundVerdict:
        if round_id in self._open:
            return await asyncio.shield(self._open[round_id][1])
        commit = self._decided.get(round_id)
        return (commit and commit.verdict) or RoundVerdict(
            committed=False, reason="it is long past"
        )

    def finish(self, round_id: str, digest: bytes) -> None:
        self._step(round_id, lambda commit: commit.finish(digest))

    def veto(self, round_id: str, reason: str, culprit: PeerId | None = None) -> None:
        self._step(round_id, lambda commit: commit.veto(reason, culprit))

    def lose(self, peer: PeerId) -> None:
        for round_id in list(self._open):
            self._step(round_id, lambda commit: commit.lose(peer))

    def receive(self, sender: PeerId, message: CommitMessage) -> None:
        assert self._owner.is_current()
        round_id = message.round_id
        if self.is_known(round_id):
            self._step(round_id, lambda commit: commit.receive(sender, message))
        elif not (message.kind == CommitMessage.VERDICT and message.committed):
            # It overtook our invitation, or the leader died before sending that. Either way the
            # round has gone wrong, and we will never report on it.
            veto = CommitMessage(
                round_id=round_id, kind=CommitMessage.VETO, reason=f"{self._us} was never invited"
            )
            if message.kind == CommitMessage.VERDICT:  # The leader has passed a veto on.
                message.kind = CommitMessage.VETO
            elif message.kind != CommitMessage.VETO:
                self._send(sender, veto)
                message = veto
            self._aborted_unseen.set(
                round_id, (sender, message), ttl=self._limits.remembered_seconds
            )
            self._on_decided(round_id)

    def repeat_veto(self, peer: PeerId, round_id: str) -> None:
        """Answers a member that has begun a round which is over here."""
        if commit := self._decided.get(round_id):
            commit.repeat_veto(peer)
        elif early := self._aborted_unseen.get(round_id):
            self._send(peer, early[1])

    def pass_on_commit(self) -> None:
        """Tells the members of our latest committed round its verdict, before we close."""
        if self._latest is not None:
            self._latest.pass_on_commit()

    def _step(self, round_id: str, event: Callable[[Commit], None]) -> None:
        assert self._owner.is_current()
        if (commit := self.commit_of(round_id)) is None:
            return
        event(commit)
        if commit.verdict is not None and round_id in self._open:
            self._open.pop(round_id)[1].set_result(commit.verdict)
            self._decided.set(round_id, commit, ttl=self._limits.remembered_seconds)
            if commit.verdict.committed:
                self._latest = commit
            self._on_decided(round_id)
