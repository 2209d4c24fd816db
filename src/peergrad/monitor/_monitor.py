"""This module joins the monitor's parts into one service."""

import socket

from peergrad.dht import AsyncDHT
from peergrad.monitor._observer import RunObserver
from peergrad.monitor._server import WebServer
from peergrad.monitor._storage._store import CheckpointStore
from peergrad.utils import AsyncResource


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
        self._observer = RunObserver(dht, run_id, store)
        self._server = WebServer(listener, self._observer.report, self._observer.list_points)
        self.url = self._server.url

    async def _open(self) -> None:
        self._depend_on(self._observer)
        await self._observer.start()
        await self._server.open()

    async def _close(self) -> None:
        await self._server.close()
        await self._observer.close()
