"""The monitor as one service: it follows the run, serves the page and saves checkpoints."""

import asyncio
import socket
from dataclasses import replace

from peergrad.dht import AsyncDHT
from peergrad.monitor._journal import Journal
from peergrad.monitor._report import Report
from peergrad.monitor._saver import Saver
from peergrad.monitor._server import Server
from peergrad.monitor._shelf import Shelf
from peergrad.optim import AsyncProgressTracker
from peergrad.utils import AsyncResource

SAMPLE_SECONDS = 1.0


class Monitor(AsyncResource):
    def __init__(
        self, dht: AsyncDHT, run_id: str, listener: socket.socket, shelf: Shelf | None = None
    ) -> None:
        super().__init__(parent=dht)
        self._journal = Journal(run_id, dht.node.runtime, dht.node.is_relayed)
        self._tracker = AsyncProgressTracker(dht, run_id, on_bulletin=self._journal.add)
        self._saver = shelf and Saver(self._tracker, shelf, dht.node.runtime)
        self._server = Server(listener, self._report, self._journal.history.list_points)
        self.url = self._server.url

    async def _open(self) -> None:
        await self._tracker.start()
        await self._server.open()
        self._tasks.spawn(self._sample_for_ever())
        if self._saver:
            self._tasks.spawn(self._saver.run())

    async def _close(self) -> None:
        await self._server.close()
        await self._tracker.close()

    async def _sample_for_ever(self) -> None:
        while True:
            self._journal.sample(self._tracker.status())
            await asyncio.sleep(SAMPLE_SECONDS)

    def _report(self) -> Report:
        report = self._journal.report(self._tracker.status())
        return replace(report, checkpoints=self._saver.state) if self._saver else report
