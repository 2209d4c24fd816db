"""Each donor of a download is being asked, is a spare, has been set aside, or has failed."""

from collections import Counter, deque
from collections.abc import Iterable

from peergrad.averaging._transfer._context import DownloadContext
from peergrad.averaging._transfer._donor_client import DonorClient
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.p2p import PeerId
from peergrad.utils import TaskOwner


class DonorPool:
    """Keeps a few donors at work, and replaces those that fail or are slow."""

    def __init__(self, context: DownloadContext, donors: Iterable[PeerId]) -> None:
        self.clients: list[DonorClient] = []
        self.declined: dict[PeerId, str] = {}
        self._context = context
        self._tasks = TaskOwner("download")
        self._spares = deque(donors)
        self._set_aside: list[PeerId] = []
        self._too_slow: list[PeerId] = []
        self._slow_replacements = 0
        self._lingering: dict[PeerId, float] = {}
        self._failures: dict[PeerId, str] = {}

    def offers(self) -> Counter[Manifest]:
        return Counter(each.manifest for each in self.clients if each.manifest is not None)

    def serving(self, manifest: Manifest) -> list[DonorClient]:
        return [each for each in self.clients if each.manifest == manifest]

    def replace_failed(self) -> None:
        for client in list(self.clients):
            if (failure := client.failure) is not None:
                self.drop(client, failure)
                if client.has_declined:
                    self.declined[client.peer_id] = failure
                until = client.lingers_until
                if until is not None and self._context.node.runtime.clock() < until:
                    self._lingering[client.peer_id] = until
                    self._spares.append(client.peer_id)
        if not (self.clients or self._spares or self._set_aside):
            self._spares.extend(self._too_slow)
            self._too_slow.clear()
        self._fill_places()

    def replace_slow(self) -> None:
        """A slow donor makes way only for one that is left to try, and is the last resort."""
        for client in list(self.clients):
            if self._should_make_way(client):
                self.drop(client, "it was too slow")
                self._too_slow.append(client.peer_id)
                self._slow_replacements += 1
                self._fill_places()

    def drop(self, client: DonorClient, reason: str) -> None:
        self._dismiss(client)
        self._failures[client.peer_id] = " ".join(reason.split())

    def set_aside_all_but(self, manifest: Manifest) -> None:
        """Lets the donors of other manifests free their states, until `recall`."""
        for client in list(self.clients):
            if client.manifest not in (None, manifest):
                self._dismiss(client)
                self._set_aside.append(client.peer_id)

    def recall(self) -> None:
        self._spares.extendleft(reversed(self._set_aside))
        self._set_aside.clear()

    def describe(self) -> str:
        """Says what each donor that was asked did."""
        outcomes = dict.fromkeys(self._set_aside, "it offered another state") | self._failures
        for client in self.clients:
            if client.manifest is None:
                outcomes.setdefault(client.peer_id, "it has not answered")
            else:
                sent, size = self._context.received[client.peer_id], client.manifest.size
                outcomes[client.peer_id] = f"it has sent {sent:,} of {size:,} bytes"
        lines = [f"\n  {peer_id}: {outcome}" for peer_id, outcome in outcomes.items()]
        return "".join(lines) or " there was no other peer to ask"

    async def close(self) -> None:
        for client in self.clients:
            client.dismiss()
        await self._tasks.close()

    def _fill_places(self) -> None:
        # A donor that is set aside keeps its place. The spares have likely moved on too, and
        # asking one after another would have each take a snapshot for nothing.
        places = self._context.limits.max_donors - len(self._set_aside)
        while self._spares and len(self.clients) < places:
            peer_id = self._spares.popleft()
            until = self._lingering.pop(peer_id, None)
            self.clients.append(
                DonorClient(self._context, peer_id, self._tasks, lingers_until=until)
            )

    def _should_make_way(self, client: DonorClient) -> bool:
        if self._slow_replacements >= self._context.limits.max_slow_replacements:
            return False
        if client.speed.is_too_slow:
            return bool(self._spares or self._set_aside)
        lags = any(client.speed.lags_behind(other.speed) for other in self.clients)
        return lags and bool(self._spares)

    def _dismiss(self, client: DonorClient) -> None:
        client.dismiss()
        self.clients.remove(client)
