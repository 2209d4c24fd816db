"""The demo's peers from start to end: it starts, follows and replaces them, and leaves none."""

import asyncio
import signal
from collections.abc import Mapping
from dataclasses import dataclass, replace

from peergrad.demo._chaos import Chaos
from peergrad.demo._display import Display
from peergrad.demo._messages import Job, Joined, Logged, Message, Outcome, Progress
from peergrad.demo._processes import PeerProcess
from peergrad.utils import PeerError


@dataclass(frozen=True, kw_only=True)
class Result:
    loss_before: float
    outcomes: Mapping[int, Outcome]
    """By peer number."""
    kills: int


class Swarm:
    def __init__(self, job: Job, text: bytes, display: Display, chaos: Chaos | None) -> None:
        """Every peer gets `job`, with a number of its own."""
        self._job = job
        self._text = text
        self._display = display
        self._chaos = chaos
        self._inbox: asyncio.Queue[tuple[int, Message | None]] = asyncio.Queue()
        self._peers: dict[int, PeerProcess] = {}
        self._holders: set[int] = set()
        self._outcomes: dict[int, Outcome] = {}
        self._loss_before: float | None = None
        self._kill_at: float | None = None
        self._kills = 0

    async def run(self) -> Result:
        """Returns when all the peers have reported. If one ends on its own, it raises."""
        try:
            for number in range(1, self._job.peers + 1):
                await self._start(number)
            while len(self._outcomes) < self._job.peers:
                await self._take_next_event()
        finally:
            for peer in self._peers.values():
                peer.kill()
            await asyncio.gather(*(peer.wait() for peer in self._peers.values()))
        assert self._loss_before is not None
        return Result(loss_before=self._loss_before, outcomes=self._outcomes, kills=self._kills)

    @property
    def _has_begun(self) -> bool:
        return self._loss_before is not None

    async def _start(self, number: int) -> None:
        self._peers[number] = await PeerProcess.start(
            replace(self._job, number=number),
            self._text,
            on_message=lambda message: self._inbox.put_nowait((number, message)),
        )

    async def _take_next_event(self) -> None:
        self._plan_kill()
        try:
            async with asyncio.timeout_at(self._kill_at):
                number, message = await self._inbox.get()
        except TimeoutError:
            await self._replace_a_peer()
        else:
            if number in self._peers:  # A killed peer's last words no longer hold.
                await self._receive(number, message)

    async def _receive(self, number: int, message: Message | None) -> None:
        match message:
            case Joined():
                self._admit(number, message)
            case Progress():
                self._display.show_progress(number, message)
            case Outcome():
                self._outcomes[number] = message
            case Logged():
                self._display.show_log(number, message)
            case None:
                raise _ended_early(number, await self._peers[number].wait())

    def _admit(self, number: int, joined: Joined) -> None:
        self._holders.add(number)
        if self._has_begun:
            self._display.show_join(number, joined)
            self._peers[number].begin()
        # The first peers begin together, or the quickest might do a short run on its own.
        elif len(self._holders) == self._job.peers:
            self._loss_before = joined.held_out_loss
            for peer in self._peers.values():
                peer.begin()

    def _plan_kill(self) -> None:
        # Once a peer has finished, the training is over and there is nothing left to disturb.
        is_training = self._has_begun and not self._outcomes
        if not (is_training and self._chaos and self._chaos.can_spare_one_of(self._holders)):
            self._kill_at = None
        elif self._kill_at is None:
            self._kill_at = asyncio.get_running_loop().time() + self._chaos.draw_delay()

    async def _replace_a_peer(self) -> None:
        assert self._chaos is not None
        victim = self._chaos.draw_victim(self._holders)
        self._peers[victim].kill()
        if (status := await self._peers[victim].wait()) != -signal.SIGKILL:
            raise _ended_early(victim, status)
        del self._peers[victim]
        self._holders.remove(victim)
        self._kill_at = None
        self._kills += 1
        replacement = self._job.peers + self._kills
        await self._start(replacement)
        self._display.show_kill(victim, replacement)


def _ended_early(number: int, status: int) -> PeerError:
    return PeerError(f"peer {number} ended early, with exit status {status}")
