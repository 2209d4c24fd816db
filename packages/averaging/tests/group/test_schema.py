"""A schema has a bounded size, and says where two peers differ."""

import pytest

from peergrad.averaging._group._schema import MAX_LISTED_TENSORS, Schema, describe_difference
from peergrad.utils import serialize

USUAL, ODD = ("float32", (8, 8)), ("float32", (8, 9))


def schema_of(tensors):
    return Schema.of({}, tensors, []).encode()


def test_the_schema_of_many_tensors_is_small():
    assert len(schema_of([USUAL] * 100_000)) < 1000


@pytest.mark.parametrize(
    ("count", "last", "difference"),
    [
        (MAX_LISTED_TENSORS - 1, [ODD], "tensor 4095 is float32 [8, 9], not float32 [8, 8]"),
        (MAX_LISTED_TENSORS, [ODD], "one of the tensors 3999 to 4096 has another shape or dtype"),
        (MAX_LISTED_TENSORS, [], "the number of tensors is 4096, not 4097"),
    ],
)
def test_a_difference_is_named_on_both_sides_of_the_limit(count, last, difference):
    ours, theirs = schema_of([USUAL] * count + last), schema_of([USUAL] * (count + 1))
    assert describe_difference(ours, theirs) == difference


@pytest.mark.parametrize("tensors", [None, (), (1,), ("1", ()), [1]], ids=str)
def test_malformed_tensors_are_called_so(tensors):
    assert "malformed" in describe_difference(serialize([{}, tensors]), schema_of([USUAL]))
