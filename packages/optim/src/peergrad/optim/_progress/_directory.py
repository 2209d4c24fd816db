"""Lists a swarm's runs in the DHT, so that an observer can tell of one whose peers have gone."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from peergrad.dht import AsyncDHT, InvalidRecordError
from peergrad.optim._progress._end import RECORD_SECONDS, STORING_SECONDS
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._progress._status import Status
from peergrad.optim._state._history import History
from peergrad.utils import NetworkError, PeerError, wait_at_most

logger = logging.getLogger("peergrad.optim")

KEY = ("peergrad/runs",)
RENEW_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class RunListing:
    """This is where a run last said that it stood. Short of its end, that may be a minute old."""

    step: int
    total_samples: int
    finished: bool


async def read_listings(dht: AsyncDHT) -> dict[str, RunListing]:
    listings = {}
    for run_id, record in (await dht.get_subkeys(KEY)).items():
        match run_id, record.value:
            case str(name), [int(step), int(samples), bool(finished), *_]:
                listings[name] = RunListing(step=step, total_samples=samples, finished=finished)
    return listings


class RunLister:
    """It belongs to the node's loop. One peer of the run renews the listing for all."""

    def __init__(
        self, dht: AsyncDHT, run_id: str, membership: RunMembership, status: Callable[[], Status]
    ) -> None:
        self._dht, self._run_id, self._membership, self._status = dht, run_id, membership, status
        self._has_joined = asyncio.Event()
        self._first_step: History | None = None
        self._earlier: RunListing | None = None
        """This was listed when we joined at step 0."""

    def note_held(self, history: History) -> None:
        """Call it whenever this peer has joined the run, and says what it holds."""
        self._has_joined.set()
        if history.step and self._first_step is None:
            self._first_step = history
            self._warn_if_begun_again()

    async def keep_listed(self) -> NoReturn:
        await self._has_joined.wait()
        if self._first_step is None:
            with contextlib.suppress(NetworkError, PeerError):
                self._earlier = (await read_listings(self._dht)).get(self._run_id)
            self._warn_if_begun_again()
        while True:
            if self._is_our_turn():
                await self.store()
            await asyncio.sleep(RENEW_SECONDS)

    async def store(self) -> None:
        """A listing only informs, so one that fails is left to the next renewal."""
        history = self._status().history
        value = [history.step, history.samples, history.is_final]
        with contextlib.suppress(NetworkError, PeerError, InvalidRecordError):
            store = self._dht.store(KEY, value, subkey=self._run_id, ttl=RECORD_SECONDS)
            await wait_at_most(STORING_SECONDS, store)

    def _warn_if_begun_again(self) -> None:
        """Only our first step tells, since a script may load a checkpoint once it has joined."""
        first, earlier = self._first_step, self._earlier
        if first is None or earlier is None or first.step > 1 or earlier.finished:
            return
        if earlier.step > max(first.step, self._status().history.step):
            logger.warning(
                "the run %r has begun again from step 0, since no peer in reach holds its step %d; "
                "a run outlasts its peers only with checkpoint_dir",
                self._run_id,
                earlier.step,
            )

    def _is_our_turn(self) -> bool:
        """It falls to the peer that is furthest on, and of those to the one with the highest id."""
        ours = self._status()
        return ours.phase.is_settled and all(
            (each.history.progress, peer) < (ours.history.progress, self._dht.peer_id)
            for peer, each in self._membership.view.compatible.items()
            if each.phase.is_settled
        )
