"""The routing table agrees with brute force, and keeps its oldest members."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st

from peergrad.dht._routing._table import BUCKET_SIZE, Contact, RoutingTable


def contact(position):
    return Contact(None, position, position.to_bytes(32))


@given(st.integers(0, 1000), st.integers(0, 300), st.sampled_from([10, 256]))
def test_the_nearest_contacts_are_those_that_brute_force_finds(seed, size, bits):
    random = Random(seed)
    ours, target = random.getrandbits(bits), random.getrandbits(bits)
    table = RoutingTable(ours)
    others = {random.getrandbits(bits) for _ in range(size)} - {ours}
    members = [position for position in others if table.add(contact(position))]
    expected = sorted(members, key=lambda position: position ^ target)[:25]
    assert [each.position for each in table.nearest(target, 25)] == expected


def test_a_full_bucket_keeps_its_members_and_replaces_a_failed_one_with_the_newest_spare():
    table, far = RoutingTable(0), [contact(1024 + index) for index in range(BUCKET_SIZE + 2)]
    assert [table.add(each) for each in far] == [True] * BUCKET_SIZE + [False] * 2
    assert table.remove(far[0].position) == far[-1]
    assert table.nearest(0, 100) == [*far[1:BUCKET_SIZE], far[-1]]
