"""Headers travel on the links between the members, so a pair with no chunks needs no stream."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._allreduce._wire_pb2 import Confirmation, HeaderMessage, UploadHeader
from peergrad.p2p import PeerId
from peergrad.utils import ChangeNotifier


@dataclass
class _Received:
    """Holds a peer's latest header, and the confirmation that has followed it, if one has."""

    header: UploadHeader
    confirmation: Confirmation | None = None


@dataclass
class _SentEarly:
    """Says who has got the header that we sent as one search began."""

    search_id: int = 0
    receivers: set[PeerId] = field(default_factory=set)


class HeaderChannel:
    """Keeps each peer's latest header, which may come before we have heard of its round.

    A peer sends a new one only once its last round is over, so one for each is enough.
    """

    def __init__(
        self,
        limits: AllReduceLimits,
        *,
        send: Callable[[PeerId, bytes], None],
        is_over: Callable[[str], bool],
    ) -> None:
        self._max_held = limits.max_held_headers
        self._is_over = is_over
        self._received: dict[PeerId, _Received] = {}
        self._arrivals = ChangeNotifier()
        self._sent_early = _SentEarly()
        self.send = send

    def send_early(self, header: UploadHeader, peers: Iterable[PeerId]) -> None:
        """Sends a header that names our search to linked peers, which may be in its group."""
        message = HeaderMessage(header=header).SerializeToString()
        self._sent_early = _SentEarly(header.search_id, set(peers := list(peers)))
        for peer in peers:
            self.send(peer, message)

    def has_sent_early(self, peer: PeerId, search_id: int | None) -> bool:
        return search_id == self._sent_early.search_id and peer in self._sent_early.receivers

    def receive(self, sender: PeerId, data: bytes) -> None:
        message = HeaderMessage.FromString(data)
        if message.HasField("header"):
            self._received.pop(sender, None)
            if not self._is_over(message.header.round_id):
                self._received[sender] = _Received(message.header)
            if len(self._received) > self._max_held:
                del self._received[next(iter(self._received))]
        elif received := self._received.get(sender):
            received.confirmation = message.confirmation
        self._arrivals.notify()

    def lose(self, peer: PeerId) -> None:
        """Notes that the link to `peer` went down, and so may have dropped our header."""
        self._sent_early.receivers.discard(peer)

    async def header_from(
        self, sender: PeerId, round_id: str, search_id: int | None
    ) -> UploadHeader:
        """With the `search_id` that brought the sender to the round, an early header will do."""

        def has_come() -> bool:
            if (received := self._received.get(sender)) is None:
                return False
            header = received.header
            return header.round_id == round_id if header.round_id else header.search_id == search_id

        await self._arrivals.wait_until(has_come)
        return self._received[sender].header

    async def confirmation_from(self, sender: PeerId, round_id: str) -> Confirmation:
        while True:
            received = self._received.get(sender)
            if received and received.header.round_id == round_id and received.confirmation:
                return received.confirmation
            await self._arrivals.wait()

    def release(self, round_id: str) -> None:
        """Drops the headers of a round that is over, since their attachments may be large."""
        held = self._received.items()
        self._received = {peer: each for peer, each in held if each.header.round_id != round_id}
