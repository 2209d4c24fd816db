"""Keeps what a caller has learnt of each server, and says which would answer soonest."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from peergrad.averaging import Lossless
from peergrad.p2p import Address, AsyncNode
from peergrad.remote._directory._records import Listing
from peergrad.remote._protocol._exchange import ServerId, exchange
from peergrad.remote._wire_pb2 import Reply, Request
from peergrad.utils import (
    ChangeNotifier,
    ExpiringStore,
    NetworkError,
    PeerError,
    TaskOwner,
    deadline,
)

# A caller stays in touch with so many servers of a name, so that it can turn to another at once.
MAX_PROBED = 8
PROBE_SECONDS, PROBE_TIMEOUT_SECONDS = 5.0, 30.0
FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS = 0.25, 30.0
FIRST_BUSY_SECONDS, LAST_BUSY_SECONDS = 0.01, 1.0
# After this long unused, a server that was slow gets another call, since it may have been cold.
RETRY_SLOW_SECONDS = 60.0
FORGET_SECONDS = 600.0
SMOOTHING = 0.3


@dataclass(eq=False)
class KnownServer:
    """Holds one caller's view of one server. Times are in seconds."""

    id: ServerId
    addresses: list[bytes]
    load: float
    round_trip: float | None = None
    """It is None until a probe is answered, and again after a failure."""
    work: float = 0.0
    """A call takes this long beyond the round trip and the wait."""
    in_flight: int = 0
    failure: str | None = None
    is_probed: bool = False
    pause: float = 0.0
    busy_pause: float = 0.0
    probe_at: float = -math.inf
    busy_until: float = -math.inf
    used_at: float = -math.inf


class ServerTable:
    """A server is called only once it has answered a probe, so no call waits for a dead one."""

    def __init__(self, node: AsyncNode, tasks: TaskOwner, changes: ChangeNotifier) -> None:
        self._node, self._tasks, self._changes = node, tasks, changes
        self._clock, self._random = node.runtime.clock, node.runtime.random
        self._servers: ExpiringStore[ServerId, KnownServer] = ExpiringStore(clock=self._clock)

    def get(self, server: ServerId) -> KnownServer | None:
        return self._servers.get(server)

    def add(self, server: ServerId, listing: Listing | None) -> KnownServer:
        known = self._servers.get(server) or KnownServer(server, [], 0.0)
        if listing is not None:
            known.addresses = listing.addresses
            known.load = listing.load if known.round_trip is None else known.load
        self._servers.set(server, known, ttl=FORGET_SECONDS)
        return known

    def probe(self, servers: Iterable[KnownServer]) -> None:
        """Asks the most promising for their load, unless they have told it lately."""
        ranked = sorted(servers, key=lambda each: (each.failure is not None, each.load))
        failed = [each for each in ranked[MAX_PROBED:] if each.failure is not None]
        for each in *ranked[:MAX_PROBED], *failed:
            if not each.is_probed and self._clock() >= each.probe_at:
                each.is_probed = True
                self._tasks.spawn_vital(self._probe(each))

    def best_of(self, servers: Iterable[KnownServer]) -> KnownServer | None:
        now = self._clock()

        def expected_seconds(server: KnownServer) -> tuple[float, int]:
            is_outdated = now - server.used_at > RETRY_SLOW_SECONDS and not server.in_flight
            work = 0.0 if is_outdated else server.work or unmeasured
            seconds = (server.round_trip or 0.0) + server.load + (server.in_flight + 1) * work
            return seconds, server.in_flight

        ready = [each for each in servers if each.round_trip is not None and each.busy_until <= now]
        unmeasured = max((each.work for each in ready), default=0.0)
        return min(ready, key=expected_seconds, default=None)

    def note_reply(self, server: KnownServer, reply: Reply, seconds: float | None) -> None:
        """`seconds` is the time of a forward pass, and otherwise None."""
        now = self._clock()
        server.load, server.probe_at = _seconds_in(reply.load), now + PROBE_SECONDS
        if reply.outcome == Reply.BUSY:
            pause = min(max(2 * server.busy_pause, FIRST_BUSY_SECONDS), LAST_BUSY_SECONDS)
            server.busy_pause, server.busy_until = pause, now + pause * self._random.uniform(0.5, 1)
            return
        server.pause = server.busy_pause = 0.0
        if seconds is not None and reply.outcome == Reply.DONE:
            work = max(seconds - (server.round_trip or 0.0) - _seconds_in(reply.waited), 0.0)
            is_first = now - server.used_at > RETRY_SLOW_SECONDS
            server.work += (1.0 if is_first else SMOOTHING) * (work - server.work)
            server.used_at = now

    def note_unanswered(self, server: KnownServer, seconds: float) -> None:
        """The caller has given up, so until the next probe that time counts as the load."""
        server.load, server.probe_at = max(server.load, seconds), self._clock() + PROBE_SECONDS

    def note_failure(self, server: KnownServer, error: Exception) -> None:
        """Calls that fail together count as one."""
        if server.failure is None or server.is_probed:
            server.pause = min(max(2 * server.pause, FIRST_PAUSE_SECONDS), LAST_PAUSE_SECONDS)
            server.probe_at = self._clock() + server.pause
        server.failure, server.round_trip = " ".join(str(error).split()), None

    async def _probe(self, server: KnownServer) -> None:
        node, peer = self._node, server.id.peer
        try:
            async with deadline(PROBE_TIMEOUT_SECONDS, "it does not answer"):
                if peer != node.peer_id and not node.is_connected(peer):
                    node.add_addresses(peer, Address.decode_all(server.addresses, peer))
                    await node.connect(peer)
                asked_at = self._clock()
                answer = await exchange(node, server.id, Request(), (), Lossless())
        except (NetworkError, PeerError) as error:
            self.note_failure(server, error)
        else:
            now = self._clock()
            server.round_trip, server.failure = now - asked_at, None
            server.load, server.probe_at = _seconds_in(answer.reply.load), now + PROBE_SECONDS
        server.is_probed = False
        self._changes.notify()


def _seconds_in(field: float) -> float:
    return field if 0 <= field < math.inf else 0.0
