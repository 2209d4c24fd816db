"""Headers travel on the links between the members, so a pair with no chunks needs no stream."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._allreduce._wire_pb2 import Confirmation, HeaderMessage, UploadHeader
from peergrad.p2p import PeerId
from peergrad.utils import ChangeNotifier


@dataclass
class _Received:
    """Holds a peer's header, and the confirmation that has followed it, if one has."""

    header: UploadHeader
    confirmation: Confirmation | None = None


@dataclass
class _SentEarly:
    """Says who has got the header that we sent as one search began."""

    search_id: int = 0
    receivers: set[PeerId] = field(default_factory=set)


class HeaderChannel:
    """Keeps the others' headers, which may come before we have heard of their rounds."""

    def __init__(
        self,
        limits: AllReduceLimits,
        *,
        send: Callable[[PeerId, bytes], None],
        is_over: Callable[[str], bool],
        on_late: Callable[[PeerId, str], None],
    ) -> None:
        """`on_late` hears of a peer that sends a header for a round that is over."""
        self._max_held = limits.max_held_headers
        self._is_over = is_over
        self._on_late = on_late
        self._received: defaultdict[PeerId, dict[str, _Received]] = defaultdict(dict)
        """They go by their round's id, oldest first. An early header has an empty one."""
        self._arrivals = ChangeNotifier()
        self._sent_early = _SentEarly()
        self.send = send

    def send_early(self, header: UploadHeader, peers: Iterable[PeerId]) -> None:
        """Sends a header that names our search to linked peers, which may be in its group.

        It replaces our last early one, so no round that used that may still be undecided.
        """
        message = HeaderMessage(header=header).SerializeToString()
        self._sent_early = _SentEarly(header.search_id, set(peers := list(peers)))
        for peer in peers:
            self.send(peer, message)

    def has_sent_early(self, peer: PeerId, search_id: int | None) -> bool:
        return search_id == self._sent_early.search_id and peer in self._sent_early.receivers

    def receive(self, sender: PeerId, data: bytes) -> None:
        message, held = HeaderMessage.FromString(data), self._received[sender]
        if message.HasField("confirmation"):
            if received := held.get(message.confirmation.round_id):
                received.confirmation = message.confirmation
        elif self._is_over(round_id := message.header.round_id):
            self._on_late(sender, round_id)
        else:
            held.pop(round_id, None)
            held[round_id] = _Received(message.header)
            if len(held) > self._max_held:
                del held[next(iter(held))]
        self._arrivals.notify()

    def lose(self, peer: PeerId) -> None:
        """Notes that the link to `peer` went down, which ends the rounds of its headers too."""
        self._sent_early.receivers.discard(peer)
        self._received.pop(peer, None)

    async def header_from(
        self, sender: PeerId, round_id: str, search_id: int | None
    ) -> UploadHeader:
        """With the `search_id` that brought the sender to the round, an early header will do."""
        while True:
            held = self._received.get(sender, {})
            if round_id in held:
                return held[round_id].header
            if "" in held and held[""].header.search_id == search_id:
                return held[""].header  # It stays: its sender may never have heard of this round.
            await self._arrivals.wait()

    async def confirmation_from(self, sender: PeerId, round_id: str) -> Confirmation:
        while True:
            received = self._received.get(sender, {}).get(round_id)
            if received and received.confirmation:
                return received.confirmation
            await self._arrivals.wait()

    def release(self, round_id: str) -> None:
        """Drops the headers of a round that is over, since their attachments may be large."""
        for held in self._received.values():
            held.pop(round_id, None)
