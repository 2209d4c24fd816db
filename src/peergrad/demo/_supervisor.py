"""The supervisor starts, follows and replaces the demo's peers, and leaves none behind."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from peergrad.demo._chaos import Chaos
from peergrad.demo._display import ProgressDisplay
from peergrad.demo._messages import (
    Message,
    PeerJob,
    PeerJoined,
    PeerLogged,
    PeerOutcome,
    PeerProgress,
)
from peergrad.demo._processes import KILLED_STATUS, PeerProcess
from peergrad.utils import PeerError, WaitNotice

logger = logging.getLogger("peergrad.demo")

# A new replica of a stage spends its first calls of `step()` on catching up.
SETTLING_STEPS = 4


class PeerSupervisor:
    """Handles the messages of all the peer processes, and the kills of `--chaos`, in one queue."""

    def __init__(
        self, job: PeerJob, text: bytes, display: ProgressDisplay, chaos: Chaos | None
    ) -> None:
        """Every peer gets `job`, with a number of its own."""
        self._job = job
        self._text = text
        self._display = display
        self._chaos = chaos
        self._events: asyncio.Queue[tuple[int, Message | None]] = asyncio.Queue()
        self._peers: dict[int, PeerProcess] = {}
        self._holders: set[int] = set()
        self._stages: dict[int, int | None] = {}
        self._steps_taken = Counter[int]()
        self._outcomes: dict[int, PeerOutcome] = {}
        self._has_begun = False
        self._kill_at: float | None = None
        self.kills = 0

    async def __aenter__(self) -> Self:
        try:
            stages = self._job.config.stages
            for number in range(1, self._job.peers + 1):
                await self._start(number, (number - 1) % stages if stages else None)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for peer in self._peers.values():
            peer.kill()
        await asyncio.gather(*(peer.wait() for peer in self._peers.values()))

    async def assemble(self) -> None:
        """The first peers begin together, or the quickest might do a short run on its own."""
        while len(self._holders) < self._job.peers:
            await self._take_next_event()

    async def train(self) -> Mapping[int, PeerOutcome]:
        """Returns when all the peers have reported. If one ends on its own, it raises."""
        self._has_begun = True
        for peer in self._peers.values():
            peer.begin()
        while len(self._outcomes) < self._job.peers:
            await self._take_next_event()
        return self._outcomes

    async def _start(self, number: int, stage: int | None) -> None:
        self._stages[number] = stage
        self._peers[number] = await PeerProcess.start(
            replace(self._job, number=number, stage=stage),
            self._text,
            on_message=lambda message: self._events.put_nowait((number, message)),
        )

    async def _take_next_event(self) -> None:
        self._plan_kill()
        try:
            async with asyncio.timeout_at(self._kill_at):
                with WaitNotice(logger, self._describe_wait):
                    number, message = await self._events.get()
        except TimeoutError:
            await self._replace_a_peer()
        else:
            if number in self._peers:  # A killed peer's last words no longer hold.
                await self._receive(number, message)

    def _describe_wait(self) -> str:
        done, verb = (self._outcomes, "finish") if self._has_begun else (self._holders, "join")
        late = ", ".join(f"peer {number}" for number in self._peers if number not in done)
        return f"still waiting for {late} to {verb}"

    async def _receive(self, number: int, message: Message | None) -> None:
        match message:
            case PeerJoined():
                self._admit(number, message)
            case PeerProgress():
                self._steps_taken[number] += 1
                self._display.show_progress(number, message)
            case PeerOutcome():
                self._outcomes[number] = message
            case PeerLogged():
                self._display.show_log(number, message)
            case None:
                raise _ended_early(number, await self._peers[number].wait())

    def _admit(self, number: int, joined: PeerJoined) -> None:
        self._holders.add(number)
        if self._has_begun:
            self._display.show_join(number, joined)
            self._peers[number].begin()

    def _in_step(self) -> dict[int, int | None]:
        """Returns the peers that could carry their stage, or the whole model, on alone."""
        return {
            number: stage
            for number in sorted(self._holders)
            if (stage := self._stages[number]) is None
            or self._steps_taken[number] >= SETTLING_STEPS
        }

    def _plan_kill(self) -> None:
        # Once a peer has finished, the training is over and there is nothing left to disturb.
        is_training = self._has_begun and not self._outcomes
        if not (is_training and self._chaos and self._chaos.victims(self._in_step())):
            self._kill_at = None
        elif self._kill_at is None:
            self._kill_at = asyncio.get_running_loop().time() + self._chaos.draw_delay()

    async def _replace_a_peer(self) -> None:
        assert self._chaos is not None
        victim = self._chaos.draw_victim(self._in_step())
        self._peers[victim].kill()
        if (status := await self._peers[victim].wait()) != KILLED_STATUS:
            raise _ended_early(victim, status)
        del self._peers[victim]
        self._holders.remove(victim)
        self._kill_at = None
        self.kills += 1
        replacement = self._job.peers + self.kills
        await self._start(replacement, self._stages[victim])
        self._display.show_kill(victim, replacement)


def _ended_early(number: int, status: int) -> PeerError:
    return PeerError(f"peer {number} ended early, with exit status {status}")
