"""This module runs all of the monitor but its web server, so that it can be simulated."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from typing import NoReturn

from peergrad.dht import AsyncDHT
from peergrad.monitor._recording._inquiry import inquire
from peergrad.monitor._recording._recorder import RunRecorder
from peergrad.monitor._recording._time_series import SAMPLE_SECONDS, TimePoint
from peergrad.monitor._report import RunReport
from peergrad.monitor._storage._saver import CheckpointSaver
from peergrad.monitor._storage._store import CheckpointStore
from peergrad.optim import AsyncProgressTracker
from peergrad.utils import AsyncResource, UsageError

logger = logging.getLogger("peergrad.monitor")

INQUIRY_SECONDS = 5.0
CHARTS_SECONDS = 30.0


class RunObserver(AsyncResource):
    """Follows the run and, if it has a store, saves the charts and checkpoints there."""

    def __init__(self, dht: AsyncDHT, run_id: str, store: CheckpointStore | None = None) -> None:
        super().__init__(parent=dht)
        self._node, self._store = dht.node, store
        saved = store.read_charts() if store else None
        self._recorder = RunRecorder(run_id, dht.node.runtime, dht.node.is_relayed, saved)
        self._tracker = AsyncProgressTracker(dht, run_id, on_bulletin=self._recorder.add)
        self._saver = store and CheckpointSaver(
            self._tracker, store, dht.node.runtime, self._recorder.is_pipeline
        )
        self._written = self._recorder.charts()
        self._write_error: str | None = None
        self._inquiries: asyncio.Task[NoReturn] | None = None

    def report(self) -> RunReport:
        report = self._recorder.report(self._tracker.status())
        return replace(report, checkpoints=self._saver.state) if self._saver else report

    def list_points(self) -> list[TimePoint]:
        return self._recorder.history.list_points()

    async def _open(self) -> None:
        self._depend_on(self._tracker)
        await self._tracker.start()
        self._tasks.spawn_vital(self._keep_sampling())
        if self._saver:
            self._tasks.spawn_vital(self._saver.run())
            self._tasks.spawn_vital(self._tracker.save_last_step(self._saver.save_last))
            self._tasks.spawn_vital(self._keep_writing_charts())

    async def _close(self) -> None:
        await self._tracker.close()
        await self._write_charts()

    async def _keep_sampling(self) -> NoReturn:
        while True:
            status = self._tracker.status()
            self._recorder.sample(status)
            if not status.peers and self._inquiries is None:
                self._inquiries = self._tasks.spawn_vital(self._keep_inquiring())
            elif status.peers and self._inquiries is not None:
                self._tasks.cancel(self._inquiries)
                self._inquiries = None
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _keep_inquiring(self) -> NoReturn:
        while True:
            inquiry = await inquire(self._node, self._tracker)
            if not self._tracker.status().peers:
                self._recorder.add_inquiry(inquiry)
            await asyncio.sleep(INQUIRY_SECONDS)

    async def _keep_writing_charts(self) -> NoReturn:
        while True:
            await asyncio.sleep(CHARTS_SECONDS)
            await self._write_charts()

    async def _write_charts(self) -> None:
        if self._store is None or (charts := self._recorder.charts()) == self._written:
            return
        try:
            await self._node.runtime.offload(partial(self._store.write_charts, charts))
        except (OSError, UsageError) as error:
            if str(error) != self._write_error:
                logger.warning("the charts were not saved: %s", error)
            self._write_error = str(error)
        else:
            self._written, self._write_error = charts, None
