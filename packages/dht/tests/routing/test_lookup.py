"""A lookup finds the nearest live nodes, and always ends."""

import math
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from peergrad.dht._limits import DHTLimits
from peergrad.dht._routing._lookup import Lookup
from peergrad.dht._routing._table import BUCKET_SIZE, Contact, RoutingTable


def contact(position):
    return Contact(None, position, position.to_bytes(32))


@given(st.integers(0, 1000), st.integers(1, 100), st.integers(1, 8), st.sampled_from([0, 0.3]))
def test_a_lookup_finds_the_live_nodes_that_brute_force_finds(seed, size, width, dead_part):
    random = Random(seed)
    everyone = [contact(position) for position in random.sample(range(2**40), size)]
    live = everyone[: math.ceil(size * (1 - dead_part))]
    target, waiting = random.getrandbits(40), []
    lookup = Lookup(target, width, DHTLimits().max_requests_per_lookup)
    lookup.suggest(live[:1])
    while not lookup.is_done:
        waiting += lookup.next_contacts()
        if random.random() < 0.1:
            lookup.time_passed()
        asked = waiting.pop(random.randrange(len(waiting)))
        if asked in live:
            table = RoutingTable(asked.position)
            for each in everyone:
                if each != asked:
                    table.add(each)
            lookup.answered(asked)
            lookup.suggest(table.nearest(target, BUCKET_SIZE))
        else:
            lookup.failed(asked)
    assert lookup.nearest() == sorted(live, key=lambda each: each.position ^ target)[:width]


def test_a_lookup_that_is_fed_ever_nearer_contacts_ends():
    lookup, asked = Lookup(0, 1, max_requests=512), 0
    lookup.suggest([contact(10_000)])
    while not lookup.is_done:
        [nearest] = lookup.next_contacts()
        asked += 1
        lookup.answered(nearest)
        lookup.suggest([contact(nearest.position - 1)])
    assert asked == 512
