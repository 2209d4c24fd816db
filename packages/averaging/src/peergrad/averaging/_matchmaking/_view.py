"""Matchmaking reads the membership's table for who is ready, and who belongs with whom."""

from collections.abc import Collection, Mapping

from peergrad.averaging._matchmaking._grid import Grid, Line
from peergrad.averaging._matchmaking._wire_pb2 import Availability, Busy, Offer
from peergrad.averaging._membership._table import Attribute, PeerTable
from peergrad.p2p import PeerId


class AvailabilityView:
    """Reads the peers' availability. It keeps nothing of its own but our turn in the grid."""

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
        self.group_size = group_size
        self._min_peers = min_peers
        self._grid: tuple[tuple[int, int], Grid] | None = None
        self._turn = 0

    @property
    def turn(self) -> int:
        """It counts the grid's turns, and only ever grows."""
        return self._turn

    @property
    def availabilities(self) -> Mapping[PeerId, Availability]:
        """Each linked averager has one."""
        return self._availability.values

    @property
    def unreachable(self) -> Collection[PeerId]:
        return self._table.unreachable

    @property
    def relinking(self) -> Collection[PeerId]:
        return self._table.relinking

    @property
    def grid(self) -> Grid | None:
        """It is None if the swarm fits in one group."""
        if self.group_size is None:
            return None
        # A new link changes the table's revision before its peer's availability is known.
        version = self._table.revision, len(self.availabilities)
        if self._grid is None or self._grid[0] != version:
            peers = [*self._table.listed, *self.availabilities]
            grid = Grid(self._us, peers, self.group_size, self._min_peers)
            self._grid = version, grid
        return self._grid[1] if self._grid[1].has_turns else None

    def assume_busy(self, peer: PeerId) -> None:
        """Takes a peer that we have invited for busy, though it has yet to say so."""
        topic = self.availabilities[peer].offer.topic
        self._availability.assume(peer, Availability(busy=Busy(topic=topic)))

    def advance_to(self, turn: int) -> None:
        self._turn = max(self._turn, turn)

    def catch_up_with_line(self) -> Line | None:
        """Returns our line, after moving on to a later turn if it has left this one behind."""
        if (grid := self.grid) is None:
            return None
        while True:
            self.advance_to(grid.first_usable_turn(self._turn))
            line = grid.line_at(self.turn)
            turns = [
                self.availabilities[peer].turn for peer in line.peers if peer in self.availabilities
            ]
            if (latest := max(turns, default=0)) <= self.turn:
                return line
            self.advance_to(latest)

    def offers_like(self, ours: Offer) -> dict[PeerId, Offer]:
        """Returns ours, and those of the peers that we might group with."""
        offers = {
            peer: each.offer for peer, each in self.availabilities.items() if each.HasField("offer")
        }
        return {self._us: ours} | {
            peer: offer
            for peer, offer in offers.items()
            if offer.topic == ours.topic
            and (offer.line == ours.line or offer.off_grid or ours.off_grid)
        }

    def expected(self, line: Line | None) -> list[PeerId]:
        """Returns the live peers that belong in our group. A line's links may be still to come."""
        if line is None:
            return list(self.availabilities)
        return sorted(line.peers - self._table.lost - {self._us})

    def round_under_way(self, topic: str) -> bool:
        """Without a cap there is one group at a time, so a latecomer waits for the next."""
        return self.group_size is None and any(
            availability.HasField("busy") and availability.busy.topic == topic
            for availability in self.availabilities.values()
        )
