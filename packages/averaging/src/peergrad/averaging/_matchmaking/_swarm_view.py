"""What one averager knows of the others: who is there, and what each is doing. No I/O."""

from collections.abc import Collection

from peergrad.averaging._matchmaking._grid import Grid, Line
from peergrad.averaging._wire_pb2 import Control, Idle, Offer
from peergrad.p2p import PeerId


class SwarmView:
    def __init__(self, us: PeerId, group_size: int | None, min_peers: int) -> None:
        self._us = us
        self._group_size = group_size
        self._min_peers = min_peers
        self._grid: Grid | None = None
        self.listed: Collection[PeerId] = ()
        self.statuses: dict[PeerId, Control] = {}
        """The latest of each linked peer."""
        self.unreachable: set[PeerId] = set()
        self._gone: set[PeerId] = set()
        self.turn = 0

    @property
    def grid(self) -> Grid | None:
        """None if the swarm fits in one group."""
        if self._group_size is None:
            return None
        if self._grid is None:
            peers = [*self.listed, *self.statuses]
            self._grid = Grid(self._us, peers, self._group_size, self._min_peers)
        return self._grid if self._grid.has_turns else None

    @property
    def busy(self) -> tuple[PeerId, ...]:
        # A copy, since the blocking averager reads this from another thread.
        return tuple(peer for peer, each in self.statuses.copy().items() if each.HasField("busy"))

    def set_listed(self, peers: Collection[PeerId]) -> None:
        self.listed, self._grid = peers, None
        self._gone.intersection_update(peers)

    def link_up(self, peer: PeerId) -> None:
        self.statuses[peer] = Control(idle=Idle())
        self.unreachable.discard(peer)
        self._gone.discard(peer)
        self._note_change(peer)

    def link_down(self, peer: PeerId) -> None:
        del self.statuses[peer]
        self._gone.add(peer)
        self._note_change(peer)

    def link_failed(self, peer: PeerId, *, has_left: bool) -> None:
        self._gone.add(peer)
        (self.unreachable.discard if has_left else self.unreachable.add)(peer)

    def current_line(self) -> Line | None:
        """Moves on to a later turn if our line has left this one behind."""
        if (grid := self.grid) is None:
            return None
        while True:
            self.turn = grid.first_usable_turn(self.turn)
            line = grid.line_at(self.turn)
            turns = [self.statuses[peer].turn for peer in line.peers if peer in self.statuses]
            if (latest := max(turns, default=0)) <= self.turn:
                return line
            self.turn = latest

    def offers_like(self, ours: Offer) -> dict[PeerId, Offer]:
        """Ours, and those of the peers that we might group with."""
        offers = {
            peer: each.offer for peer, each in self.statuses.items() if each.HasField("offer")
        }
        return {self._us: ours} | {
            peer: offer
            for peer, offer in offers.items()
            if offer.topic == ours.topic and (offer.line == ours.line or offer.stray or ours.stray)
        }

    def expected(self, line: Line | None) -> list[PeerId]:
        """The live peers that belong in our group. Links within a line may still be coming up."""
        return list(self.statuses) if line is None else sorted(line.peers - self._gone - {self._us})

    def round_under_way(self, topic: str) -> bool:
        """Without a cap there is one group at a time, so a latecomer waits for the next."""
        return self._group_size is None and any(
            status.HasField("busy") and status.busy.topic == topic
            for status in self.statuses.values()
        )

    def _note_change(self, peer: PeerId) -> None:
        if self._group_size is not None and peer not in self.listed:
            self._grid = None
