"""Tells the user about the peers that a step waits for, or goes on without."""

import logging
from collections.abc import Collection

from peergrad.averaging import NoStateError
from peergrad.optim._progress._absentees import Absentees
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._recovery._downloads import Downloads
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError, TaskOwner

logger = logging.getLogger("peergrad.optim")


class PeerNotices:
    """It asks about each odd peer once, in the background, so that no step waits for the answer."""

    def __init__(
        self,
        membership: RunMembership,
        absentees: Absentees,
        downloads: Downloads,
        tasks: TaskOwner,
    ) -> None:
        self._membership = membership
        self._absentees = absentees
        self._downloads = downloads
        self._tasks = tasks
        self._asked_peers: set[PeerId] = set()
        self._asked_configs: set[bytes] = set()

    def before_step(self, step: int, *, min_peers: int) -> None:
        view = self._membership.view
        if (count := len(view.compatible) + 1) < min_peers:
            logger.warning(
                "step %d waits for more peers: the run has %d, and min_peers is %d",
                step,
                count,
                min_peers,
            )
        unheard = set(self._membership.unheard)
        self._asked_peers &= unheard
        for peer in sorted(unheard - self._asked_peers):
            if self._membership.has_refused(peer):
                self._asked_peers.add(peer)
                self._tasks.spawn(self._warn_of_version(peer))
        for digest, peers in view.incompatible.items():
            if digest not in self._asked_configs:
                self._asked_configs.add(digest)
                self._tasks.spawn(self._warn_of_config(peers))

    async def _warn_of_version(self, peer: PeerId) -> None:
        if await self._absentees.identify(peer):
            logger.warning("%s is at another wire version, and so is left out of the run", peer)

    async def _warn_of_config(self, peers: Collection[PeerId]) -> None:
        """They began the run too, unaware of us. Neither side is stopped for the other's sake."""
        try:
            await self._downloads.require_like_ours(peers)
        except MismatchError as error:
            logger.warning("%d peers train without us, since %s", len(peers), error)
        except NoStateError as error:
            logger.debug("cannot compare models: %s", error)
