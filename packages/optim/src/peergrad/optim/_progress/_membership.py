"""Reads a run's membership as the progress of its peers."""

import asyncio

from peergrad.averaging import Attribute, Membership
from peergrad.dht import AsyncDHT
from peergrad.optim._progress._status import Report, Status
from peergrad.optim._progress._view import RunView
from peergrad.p2p import PeerId
from peergrad.utils import TaskOwner

ATTRIBUTE = "progress/6"
"""Its number is the version of `Status` and of the step's protocol."""


def name_of_run(run_id: str) -> str:
    """Returns the name of the run's membership, by which its peers find each other."""
    return f"run/{run_id}"


class RunMembership:
    """It publishes our status, and gives views of the others'. Observers have one too.

    A report only replaces one entry in the membership's table. A view is copied from that when
    somebody asks for one, so the reports that come between two decisions cost one copy together.
    """

    def __init__(self, dht: AsyncDHT, run_id: str, config_digest: bytes) -> None:
        self.service = Membership(dht, name_of_run(run_id))
        self.changes = self.service.changes
        self._clock = dht.node.runtime.clock
        self._reports = Attribute(ATTRIBUTE, self._parse)
        self._ignored: frozenset[PeerId] = frozenset()
        self._latest = -1, RunView(config_digest=config_digest)

    @property
    def view(self) -> RunView:
        """Any thread may ask. It is the same object for as long as nothing has changed."""
        (copied_at, view), revision, ignored = self._latest, self._reports.revision, self._ignored
        if copied_at != revision or view.ignored is not ignored:
            reports = self._reports.copy()
            view = RunView(config_digest=view.config_digest, reports=reports, ignored=ignored)
            self._latest = revision, view
        return view

    @property
    def unheard(self) -> list[PeerId]:
        """These peers are known to the membership, and have sent no status that we can read."""
        known = self.service.unheard | self.service.table.linked.keys()
        return sorted(known - self._reports.values.keys())

    def has_refused(self, peer: PeerId) -> bool:
        """Tells whether an unheard peer may be reachable, and so has left or speaks otherwise."""
        table = self.service.table
        return peer in table.linked or (peer in table.lost and peer not in table.unreachable)

    async def open(self, ours: Status, tasks: TaskOwner) -> None:
        """Returns once we have the status of each listed peer that answers soon."""
        self.service.add_attribute(self._reports, ours.encode())
        await self.service.open(tasks)

    async def close(self) -> None:
        await self.service.close()

    def publish(self, ours: Status) -> None:
        self.service.publish(self._reports, ours.encode())

    async def ignore(self, peer: PeerId, seconds: float) -> None:
        """Keeps the peer's history from competing until the call returns, after `seconds`."""
        self._set_ignored(self._ignored | {peer})
        await asyncio.sleep(seconds)
        self._set_ignored(self._ignored - {peer})

    def _set_ignored(self, peers: frozenset[PeerId]) -> None:
        self._ignored = peers
        self.changes.notify()

    def _parse(self, data: bytes, earlier: Report | None) -> Report:
        return Report.of(Status.decode(data), self._clock(), earlier)
