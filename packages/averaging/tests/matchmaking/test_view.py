"""The view of the swarm follows the membership's table."""

from peergrad.averaging import Attribute
from peergrad.averaging._matchmaking._view import AvailabilityView
from peergrad.averaging._matchmaking._wire_pb2 import Availability
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.averaging._membership._table import PeerTable
from peergrad.p2p import PeerId


def test_the_grid_counts_an_unlisted_peer_though_it_was_read_while_that_one_greeted():
    us, *listed, newcomer = [PeerId(b"\x12\x20" + index.to_bytes(32)) for index in range(4)]
    table = PeerTable(MembershipLimits())
    table.add(attribute := Attribute("availability", lambda *_: Availability()))
    view = AvailabilityView(us, table, attribute, group_size=2, min_peers=2)
    table.set_listed(listed)
    table.link_up(newcomer)
    assert view.grid.size == 3
    table.update(newcomer, "availability", b"")
    assert view.grid.size == 4
