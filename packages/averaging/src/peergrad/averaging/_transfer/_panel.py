"""The donors of one download: those being asked, those in reserve, and those that have failed."""

from collections import Counter, deque
from collections.abc import Iterable

from peergrad.averaging._transfer._job import Job
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.averaging._transfer._source import Source
from peergrad.p2p import PeerId
from peergrad.utils import TaskOwner

MAX_DONORS_AT_ONCE = 4
# If it is our own link that is slow, no donor will do better.
MAX_SLOW_REPLACEMENTS = 8


class Panel:
    def __init__(self, job: Job, donors: Iterable[PeerId]) -> None:
        self.sources: list[Source] = []
        self._job = job
        self._tasks = TaskOwner("download")
        self._spares = deque(donors)
        self._set_aside: list[PeerId] = []
        self._too_slow: list[PeerId] = []
        self._slow_replacements = 0
        self._lingering: dict[PeerId, float] = {}
        self._failures: dict[PeerId, str] = {}

    def offers(self) -> Counter[Manifest]:
        return Counter(each.manifest for each in self.sources if each.manifest is not None)

    def serving(self, manifest: Manifest) -> list[Source]:
        return [each for each in self.sources if each.manifest == manifest]

    def replace_failed(self) -> None:
        for source in list(self.sources):
            if (failure := source.failure) is not None:
                self.drop(source, failure)
                until = source.lingers_until
                if until is not None and self._job.node.runtime.clock() < until:
                    self._lingering[source.peer_id] = until
                    self._spares.append(source.peer_id)
        if not (self.sources or self._spares or self._set_aside):
            self._spares.extend(self._too_slow)
            self._too_slow.clear()
        self._fill_places()

    def replace_slow(self) -> None:
        """A slow donor makes way only for one that is left to try, and is the last resort."""
        for source in list(self.sources):
            if self._slow_replacements < MAX_SLOW_REPLACEMENTS and self._should_make_way(source):
                self.drop(source, "it was too slow")
                self._too_slow.append(source.peer_id)
                self._slow_replacements += 1
                self._fill_places()

    def drop(self, source: Source, reason: str) -> None:
        self._dismiss(source)
        self._failures[source.peer_id] = " ".join(reason.split())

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
            if source.manifest is None:
                outcomes.setdefault(source.peer_id, "it has not answered")
            else:
                sent, size = self._job.received[source.peer_id], source.manifest.size
                outcomes[source.peer_id] = f"it has sent {sent:,} of {size:,} bytes"
        lines = [f"\n  {peer_id}: {outcome}" for peer_id, outcome in outcomes.items()]
        return "".join(lines) or " there was no other peer to ask"

    async def close(self) -> None:
        for source in self.sources:
            source.dismiss()
        await self._tasks.close()

    def _fill_places(self) -> None:
        # A donor that is set aside keeps its place. The spares have likely moved on too, and
        # asking one after another would have each take a snapshot for nothing.
        while self._spares and len(self.sources) + len(self._set_aside) < MAX_DONORS_AT_ONCE:
            peer_id = self._spares.popleft()
            until = self._lingering.pop(peer_id, None)
            self.sources.append(Source(self._job, peer_id, self._tasks, lingers_until=until))

    def _should_make_way(self, source: Source) -> bool:
        if source.speed.is_crawling:  # Even to start again with another state is better.
            return bool(self._spares or self._set_aside)
        lags = any(source.speed.lags_behind(other.speed) for other in self.sources)
        return lags and bool(self._spares)

    def _dismiss(self, source: Source) -> None:
        source.dismiss()
        self.sources.remove(source)
