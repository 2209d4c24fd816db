"""Remembers that the run has finished, also once the peers that hold its final state have gone.

Those peers say so on the membership, and leave a record in the DHT for peers that come later.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from peergrad.averaging import Attribute
from peergrad.dht import AsyncDHT, InvalidRecordError
from peergrad.optim._progress._membership import RunMembership
from peergrad.utils import NetworkError, PeerError, UsageError, deserialize, serialize, wait_at_most

ATTRIBUTE = "end/1"
RECORD_SECONDS = 30 * 24 * 3600.0
# A peer that was cut off while the run finished learns of that within this time.
READING_SECONDS = 30.0
STORING_SECONDS = 10.0


class RunFinishedError(UsageError):
    """The run is over, and no peer that can be reached still holds its final state."""


class End(NamedTuple):
    """This says where a run has finished."""

    stage: int
    step: int
    total_steps: int
    """Only a peer with more than these means to take the run further."""

    def error(self, run_id: str) -> RunFinishedError:
        return RunFinishedError(
            f"the run {run_id!r} has finished at step {self.step}, and no live peer holds its "
            "final state; start with a checkpoint_dir that has it, or use a new run_id"
        )


class EndRecord:
    """It belongs to the node's loop. It ignores the ends of runs with another model or strategy."""

    def __init__(
        self, dht: AsyncDHT, run_id: str, membership: RunMembership, on_news: Callable[[End], None]
    ) -> None:
        self._dht, self._service, self._on_news = dht, membership.service, on_news
        self._config = membership.view.config_digest
        self._key = ("peergrad/end", run_id, self._config)
        self._attribute = Attribute(ATTRIBUTE, self._parse)
        self._service.add_attribute(self._attribute, b"")
        self.known: End | None = None

    async def read(self) -> None:
        if (record := await self._dht.get(self._key)) is not None:
            self._note(record.value)

    async def keep_reading(self) -> NoReturn:
        while True:
            await asyncio.sleep(READING_SECONDS)
            with contextlib.suppress(NetworkError, PeerError):
                await self.read()

    async def announce(self, end: End) -> None:
        """It waits for the record, since the process may exit next."""
        self._note(list(end))
        self._service.publish(self._attribute, serialize([self._config, list(end)]))
        if self.known is not None and self.known.stage == end.stage:
            with contextlib.suppress(NetworkError, PeerError, InvalidRecordError):
                store = self._dht.store(self._key, list(end), ttl=RECORD_SECONDS)
                await wait_at_most(STORING_SECONDS, store)

    def _parse(self, data: bytes, _: None) -> None:
        match deserialize(data) if data else None:
            case [config, end] if config == self._config:
                self._note(end)

    def _note(self, tree: object) -> None:
        match tree:
            case [int(stage), int(step), int(total)] if not self.known or stage > self.known.stage:
                self.known = End(stage, step, total)
                self._on_news(self.known)
