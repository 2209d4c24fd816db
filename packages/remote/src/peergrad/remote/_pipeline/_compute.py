"""Hands work to the training thread, and tells the other peers if a piece of it is stuck."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from peergrad.remote._pipeline._limits import STUCK_FACTOR, STUCK_SECONDS
from peergrad.remote._pipeline._roster import Roster
from peergrad.utils import Offload

T = TypeVar("T")

_FORGETTING = 0.99


class Compute:
    """A peer's heartbeats go on while its loader or its device hangs, so it must say so itself."""

    def __init__(self, offload: Offload, roster: Roster) -> None:
        self.offload, self._roster = offload, roster
        self._longest = 0.0

    async def __call__(self, function: Callable[[], T]) -> T:
        limit, started = max(STUCK_SECONDS, STUCK_FACTOR * self._longest), self._roster.clock()
        note_stuck = partial(self._roster.update, is_stuck=True)
        timer = asyncio.get_running_loop().call_later(limit, note_stuck)
        try:
            return await self.offload(function)
        finally:
            timer.cancel()
            self._longest = max(_FORGETTING * self._longest, self._roster.clock() - started)
            if self._roster.ours.is_stuck:
                self._roster.update(is_stuck=False)
