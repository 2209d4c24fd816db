"""The donors of one download: those being asked, those in reserve, and those that have failed."""

from collections import Counter, deque
from collections.abc import Iterable

from peergrad.averaging._transfer._job import Job
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.averaging._transfer._source import Source
from peergrad.p2p import PeerId
from peergrad.utils import TaskOwner

MAX_DONORS_AT_ONCE = 4


class Panel:
    def __init__(self, job: Job, donors: Iterable[PeerId]) -> None:
        self.sources: list[Source] = []
        self._job = job
        self._tasks = TaskOwner("download")
        self._spares = deque(donors)
        self._set_aside: list[PeerId] = []
        self._failures: dict[PeerId, str] = {}

    def offers(self) -> Counter[Manifest]:
        return Counter(each.manifest for each in self.sources if each.manifest is not None)

    def serving(self, manifest: Manifest) -> list[Source]:
        return [each for each in self.sources if each.manifest == manifest]

    def replace_failed(self) -> None:
        for source in list(self.sources):
            if (failure := source.failure) is not None:
                self.drop(source, failure)
        # A donor that is set aside keeps its place. The spares have likely moved on too, and
        # asking one after another would have each take a snapshot for nothing.
        while self._spares and len(self.sources) + len(self._set_aside) < MAX_DONORS_AT_ONCE:
            self.sources.append(Source(self._job, self._spares.popleft(), self._tasks))

    def drop(self, source: Source, reason: str) -> None:
        self._dismiss(source)
        self._failures[source.peer_id] = reason

    def set_aside_all_but(self, manifest: Manifest) -> None:
        """Lets the donors of other manifests free their states, until `recall`."""
        for source in list(self.sources):
            if source.manifest not in (None, manifest):
                self._dismiss(source)
                self._set_aside.append(source.peer_id)

    def recall(self) -> None:
        self._spares.extendleft(reversed(self._set_aside))
        self._set_aside.clear()

    def describe(self) -> str:
        """What each donor that was asked did."""
        outcomes = dict.fromkeys(self._set_aside, "it offered another state") | self._failures
        for source in self.sources:
            outcomes[source.peer_id] = (
                "it has not answered"
                if source.manifest is None
                else f"it has sent {self._job.received[source.peer_id]:,} of "
                f"{source.manifest.size:,} bytes"
            )
        lines = [f"\n  {peer_id}: {outcome}" for peer_id, outcome in outcomes.items()]
        return "".join(lines) or " there was no other peer to ask"

    async def close(self) -> None:
        for source in self.sources:
            source.dismiss()
        await self._tasks.close()

    def _dismiss(self, source: Source) -> None:
        source.dismiss()
        self.sources.remove(source)
