"""Follows the bulletins of a run's peers, for an observer."""

import asyncio
import logging
from collections.abc import Callable

from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._telemetry._bulletin import Bulletin, verify
from peergrad.optim._telemetry._publisher import Publisher
from peergrad.optim._telemetry._wire_pb2 import Empty
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import PeergradError, ProtocolError, TaskOwner

logger = logging.getLogger("peergrad.optim")

RETRY_SECONDS = 0.5


class Subscriber:
    """It keeps a stream to each trainer and helper that the membership has."""

    def __init__(
        self,
        node: AsyncNode,
        run_id: str,
        membership: RunMembership,
        tasks: TaskOwner,
        on_bulletin: Callable[[Bulletin], None],
    ) -> None:
        self._node = node
        self._run_id = run_id
        self._membership = membership
        self._tasks = tasks
        self._on_bulletin = on_bulletin
        self._followed: set[PeerId] = set()
        self._refused: set[PeerId] = set()
        """They sent something unsound, and are left alone until they come anew."""

    async def run(self) -> None:
        while True:
            reports = self._membership.view.reports
            self._refused &= reports.keys()
            for peer, report in reports.items():
                is_observer = not report.status.config_digest
                if not (is_observer or peer in self._followed or peer in self._refused):
                    self._followed.add(peer)
                    self._tasks.spawn(self._follow(peer))
            await self._membership.changes.wait()

    async def _follow(self, peer: PeerId) -> None:
        stub = Publisher.stub(self._node, peer, namespace=self._run_id, timeout=None)
        try:
            async for signed in stub.follow(Empty()):
                self._deliver(verify(signed, peer, self._run_id))
        except ProtocolError as error:
            logger.warning("the bulletins of %s are ignored: %s", peer, error)
            self._refused.add(peer)
        except PeergradError as error:
            logger.debug("cannot follow %s: %s", peer, error)
        await asyncio.sleep(RETRY_SECONDS)
        self._followed.remove(peer)
        self._membership.changes.notify()

    def _deliver(self, bulletin: Bulletin) -> None:
        try:
            self._on_bulletin(bulletin)
        except Exception:
            logger.exception("on_bulletin failed")
