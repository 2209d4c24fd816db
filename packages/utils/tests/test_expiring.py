import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.utils import ExpiringStore, UsageError


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@given(st.lists(st.tuples(st.sampled_from("sspw"), st.integers(0, 3), st.integers(1, 5))))
def test_it_behaves_like_a_dict_that_is_filtered_by_time(operations):
    clock, model = Clock(), {}
    store = ExpiringStore(clock=clock)
    for index, (operation, key, seconds) in enumerate(operations):
        if operation == "s":
            store.set(key, index, ttl=seconds)
            model[key] = index, clock.now + seconds
        elif operation == "p":
            assert store.pop(key) == model.pop(key, [None])[0]
        else:
            clock.now += seconds
            model = {key: entry for key, entry in model.items() if entry[1] > clock.now}
        assert dict(store.items()) == {key: value for key, (value, _) in model.items()}
        assert (len(store), key in store) == (len(model), key in model)
        assert store.ttl(key) == (model[key][1] - clock.now if key in model else None)


def test_a_full_store_drops_what_is_closest_to_expiry():
    clock, dropped = Clock(), []
    store = ExpiringStore(max_size=2, clock=clock, on_drop=lambda *item: dropped.append(item))
    store.set("long", 1, ttl=1)
    store.set("long", 2, ttl=100)
    store.set("short", 3, ttl=10)
    store.set("new", 4, ttl=5)
    assert store.items() == [("long", 2), ("new", 4)]
    clock.now = 5
    assert store.get("new") is None
    assert dropped == [("short", 3), ("new", 4)]


@pytest.mark.parametrize("ttl", [0, -1, math.nan, math.inf, "5", None, True])
def test_a_bad_lifetime_changes_nothing(ttl):
    store = ExpiringStore()
    store.set("key", "old", ttl=60)
    with pytest.raises(UsageError, match="ttl"):
        store.set("key", "new", ttl=ttl)
    assert store.get("key") == "old"


def test_rewriting_a_key_takes_no_more_memory():
    store = ExpiringStore()
    tracemalloc.start()
    for _ in range(10_000):
        store.set("key", None, ttl=1000)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 20_000
