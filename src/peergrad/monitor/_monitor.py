"""This module joins the monitor's parts into one service."""

import asyncio
import socket
from dataclasses import replace

from peergrad.dht import AsyncDHT
from peergrad.monitor._recorder import RunRecorder
from peergrad.monitor._report import RunReport
from peergrad.monitor._saver import CheckpointSaver
from peergrad.monitor._server import WebServer
from peergrad.monitor._store import CheckpointStore
from peergrad.optim import AsyncProgressTracker
from peergrad.utils import AsyncResource

SAMPLE_SECONDS = 1.0


class Monitor(AsyncResource):
    """Follows the run, serves the page and, if it has a store, saves checkpoints."""

    def __init__(
        self,
        dht: AsyncDHT,
        run_id: str,
        listener: socket.socket,
        store: CheckpointStore | None = None,
    ) -> None:
        super().__init__(parent=dht)
        self._recorder = RunRecorder(run_id, dht.node.runtime, dht.node.is_relayed)
        self._tracker = AsyncProgressTracker(dht, run_id, on_bulletin=self._recorder.add)
        self._saver = store and CheckpointSaver(self._tracker, store, dht.node.runtime)
        self._server = WebServer(listener, self._report, self._recorder.history.list_points)
        self.url = self._server.url

    async def _open(self) -> None:
        self._depend_on(self._tracker)
        await self._tracker.start()
        await self._server.open()
        self._tasks.spawn_vital(self._sample_for_ever())
        if self._saver:
            self._tasks.spawn_vital(self._saver.run())

    async def _close(self) -> None:
        await self._server.close()
        await self._tracker.close()

    async def _sample_for_ever(self) -> None:
        while True:
            self._recorder.sample(self._tracker.status())
            await asyncio.sleep(SAMPLE_SECONDS)

    def _report(self) -> RunReport:
        report = self._recorder.report(self._tracker.status())
        return replace(report, checkpoints=self._saver.state) if self._saver else report
