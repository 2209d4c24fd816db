"""The membership's table as matchmaking reads it: who is ready, and who belongs with whom."""

from collections.abc import Collection, Mapping

from peergrad.averaging._matchmaking._grid import Grid, Line
from peergrad.averaging._matchmaking._wire_pb2 import Availability, Busy, Offer
from peergrad.averaging._membership._table import Attribute, PeerTable
from peergrad.p2p import PeerId


class SwarmView:
    """It keeps nothing of its own but our turn in the grid."""

    def __init__(
        self,
        us: PeerId,
        table: PeerTable,
        availability: Attribute[Availability],
        *,
        group_size: int | None,
        min_peers: int,
    ) -> None:
        self._us = us
        self._table = table
        self._availability = availability
        self._group_size = group_size
        self._min_peers = min_peers
        self._grid: tuple[int, Grid] | None = None
        self.turn = 0

    @property
    def statuses(self) -> Mapping[PeerId, Availability]:
        """Each linked averager has one."""
        return self._availability.values

    @property
    def unreachable(self) -> Collection[PeerId]:
        return self._table.unreachable

    @property
    def grid(self) -> Grid | None:
        """It is None if the swarm fits in one group."""
        if self._group_size is None:
            return None
        if self._grid is None or self._grid[0] != self._table.revision:
            peers = [*self._table.listed, *self.statuses]
            grid = Grid(self._us, peers, self._group_size, self._min_peers)
            self._grid = self._table.revision, grid
        return self._grid[1] if self._grid[1].has_turns else None

    def spend_offer(self, peer: PeerId) -> None:
        """Takes a peer that we have invited for busy, though it has yet to say so."""
        topic = self.statuses[peer].offer.topic
        self._availability.assume(peer, Availability(busy=Busy(topic=topic)))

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
        """Returns ours, and those of the peers that we might group with."""
        offers = {
            peer: each.offer for peer, each in self.statuses.items() if each.HasField("offer")
        }
        return {self._us: ours} | {
            peer: offer
            for peer, offer in offers.items()
            if offer.topic == ours.topic and (offer.line == ours.line or offer.stray or ours.stray)
        }

    def expected(self, line: Line | None) -> list[PeerId]:
        """Returns the live peers that belong in our group. A line's links may be still to come."""
        if line is None:
            return list(self.statuses)
        return sorted(line.peers - self._table.lost - {self._us})

    def round_under_way(self, topic: str) -> bool:
        """Without a cap there is one group at a time, so a latecomer waits for the next."""
        return self._group_size is None and any(
            status.HasField("busy") and status.busy.topic == topic
            for status in self.statuses.values()
        )
