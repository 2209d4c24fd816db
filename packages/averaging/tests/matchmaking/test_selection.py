"""The offers decide who may be in a group."""

from peergrad.averaging._matchmaking._selection import select
from peergrad.averaging._matchmaking._wire_pb2 import Offer
from peergrad.p2p import PeerId

IDS = [PeerId(b"\x12\x20" + index.to_bytes(32)) for index in range(8)]


def chosen(*offers):
    return [IDS.index(peer) for peer in select(dict(zip(IDS, offers, strict=False)))]


def test_selection_honours_schema_conflicts_and_each_peers_minimum():
    plain = Offer(min_peers=2)
    assert chosen(plain) == []
    assert chosen(Offer(min_peers=4), plain, plain) == [1, 2]
    assert chosen(Offer(min_peers=3), plain, plain) == [0, 1, 2]
    assert chosen(Offer(schema=b"odd"), plain, plain) == [1, 2]
    shuns_first = Offer(avoided=[bytes(IDS[0])])
    assert chosen(plain, shuns_first, shuns_first) == [1, 2]
    assert chosen(plain, shuns_first, plain) == [0, 2]
