from collections import OrderedDict, namedtuple

from peergrad.utils import map_leaves


def test_leaves_change_in_order_and_containers_become_plain():
    point = namedtuple("Point", "x y")
    seen = []
    mapped = map_leaves(OrderedDict(b=[1, point(2, "ab")], a={}), lambda x: seen.append(x) or x * 2)
    assert mapped == {"b": [2, (4, "abab")], "a": {}}
    assert seen == [1, 2, "ab"]
    assert (type(mapped), type(mapped["b"][1])) == (dict, tuple)


def test_a_container_can_be_a_leaf():
    assert map_leaves([(1, 2), "abc"], len, is_leaf=lambda x: isinstance(x, tuple)) == [2, 3]
