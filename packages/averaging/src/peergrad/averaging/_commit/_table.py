"""The commits that an averager takes part in: those under way, and recent verdicts."""

import asyncio
from collections.abc import Callable

from peergrad.averaging._commit._commit import Commit, Verdict
from peergrad.averaging._commit._wire_pb2 import CommitMessage
from peergrad.averaging._group._group import Group
from peergrad.p2p import PeerId
from peergrad.utils import Clock, ExpiringStore

# A member in doubt asks within seconds of losing its coordinator.
REMEMBERED_ROUNDS = 128
REMEMBERED_SECONDS = 600.0


class CommitTable:
    """Drives each `Commit` to its verdict, also after the call that began it has ended."""

    def __init__(
        self,
        us: PeerId,
        clock: Clock,
        *,
        send: Callable[[PeerId, CommitMessage], None],
        on_decided: Callable[[str], None],
    ) -> None:
        self._us = us
        self._send = send
        self._on_decided = on_decided
        self._open: dict[str, tuple[Commit, asyncio.Future[Verdict]]] = {}
        self._decided: ExpiringStore[str, Commit] = ExpiringStore(
            max_size=REMEMBERED_ROUNDS, clock=clock
        )
        self._latest: Commit | None = None
        # Rounds that failed before we heard of them, with the message that told us.
        self._spoiled: ExpiringStore[str, tuple[PeerId, CommitMessage]] = ExpiringStore(
            max_size=REMEMBERED_ROUNDS, clock=clock
        )

    def begin(self, group: Group) -> None:
        if group.id in self._open or group.id in self._decided:
            return
        commit = Commit(group.id, group.members, self._us, self._send)
        self._open[group.id] = commit, asyncio.get_running_loop().create_future()
        if early := self._spoiled.pop(group.id):
            self.receive(*early)

    def commit_of(self, round_id: str) -> Commit | None:
        return self._open[round_id][0] if round_id in self._open else self._decided.get(round_id)

    def is_over(self, round_id: str) -> bool:
        return round_id in self._decided or round_id in self._spoiled

    async def verdict(self, round_id: str) -> Verdict:
        if round_id in self._open:
            return await asyncio.shield(self._open[round_id][1])
        commit = self._decided.get(round_id)
        return (commit and commit.verdict) or Verdict(committed=False, reason="it is long past")

    def finish(self, round_id: str, digest: bytes) -> None:
        self._step(round_id, lambda commit: commit.finish(digest))

    def veto(self, round_id: str, reason: str, culprit: PeerId | None = None) -> None:
        self._step(round_id, lambda commit: commit.veto(reason, culprit))

    def lose(self, peer: PeerId) -> None:
        for round_id in list(self._open):
            self._step(round_id, lambda commit: commit.lose(peer))

    def receive(self, sender: PeerId, message: CommitMessage) -> None:
        round_id = message.round_id
        if self.commit_of(round_id) is not None:
            self._step(round_id, lambda commit: commit.receive(sender, message))
        elif message.kind != CommitMessage.VERDICT:
            # It overtook our invitation, or the leader died before sending that. Either way the
            # round has gone wrong, and we will never report on it.
            veto = CommitMessage(
                round_id=round_id, kind=CommitMessage.VETO, reason=f"{self._us} was never invited"
            )
            if message.kind != CommitMessage.VETO:
                self._send(sender, veto)
                message = veto
            self._spoiled.set(round_id, (sender, message), ttl=REMEMBERED_SECONDS)
            self._on_decided(round_id)

    def say_goodbye(self) -> None:
        if self._latest is not None:
            self._latest.say_goodbye()

    def _step(self, round_id: str, event: Callable[[Commit], None]) -> None:
        if (commit := self.commit_of(round_id)) is None:
            return
        event(commit)
        if commit.verdict is not None and round_id in self._open:
            self._open.pop(round_id)[1].set_result(commit.verdict)
            self._decided.set(round_id, commit, ttl=REMEMBERED_SECONDS)
            if commit.verdict.committed:
                self._latest = commit
            self._on_decided(round_id)
