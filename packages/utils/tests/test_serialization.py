import collections
import enum

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.utils import ProtocolError, UsageError, deserialize, serialize

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(scalars | st.tuples(scalars, scalars), inner)
    ),
    max_leaves=20,
)


def nested(levels):
    value = 0
    for _ in range(levels):
        value = (value,)
    return value


@given(values)
def test_a_value_comes_back_with_the_same_types(value):
    assert repr(deserialize(serialize(value))) == repr(value)


@given(st.binary(max_size=40))
def test_any_bytes_give_a_plain_value_or_a_protocol_error(data):
    try:
        value = deserialize(data)
    except ProtocolError:
        return
    assert repr(deserialize(serialize(value))) == repr(value)


def test_the_encoding_of_a_tuple_is_stable():
    assert serialize((1, [2])) == b"\x93\xc7\x00\x00\x01\x91\x02"


def test_a_subclass_travels_as_its_base_type():
    point = collections.namedtuple("Point", "x y")(1, 2)
    colour = enum.Enum("Colour", {"RED": "red"}, type=str).RED
    value = collections.OrderedDict(a=point, b=enum.IntEnum("Level", "LOW").LOW, c=colour)
    assert repr(deserialize(serialize(value))) == "{'a': (1, 2), 'b': 1, 'c': 'red'}"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({1, 2}, "set is not supported"),
        ([{"a": object()}], "object is not supported"),
        (msgpack.ExtType(0, b""), "ExtType is not supported"),
        (2**64, "64 bits"),
        ("\ud800", "surrogate"),
    ],
)
def test_an_unsupported_value_is_named(value, cause):
    with pytest.raises(UsageError, match=cause):
        serialize(value)


def test_nesting_is_limited_both_ways():
    assert deserialize(serialize(nested(32))) == nested(32)
    with pytest.raises(UsageError, match="32 levels"):
        serialize(nested(33))
    with pytest.raises(ProtocolError, match="32 levels"):
        deserialize(b"\x91" * 33 + b"\x00")
    with pytest.raises(ProtocolError):
        deserialize(b"\x91" * 100_000 + b"\x00")


@pytest.mark.large
def test_the_number_of_containers_is_limited_both_ways():
    assert len(deserialize(serialize([[]] * 249_999))) == 249_999
    with pytest.raises(UsageError, match="250,000"):
        serialize([[]] * 250_000)
    with pytest.raises(ProtocolError, match="250,000"):
        deserialize(msgpack.packb([{}] * 250_000))


def test_a_caller_may_allow_more_containers():
    data = serialize([[]] * 250_000, max_containers=250_001)
    assert len(deserialize(data, max_containers=250_001)) == 250_000


def test_size_is_limited_both_ways():
    data = serialize(b"12345678", max_bytes=10)
    assert deserialize(data, max_bytes=10) == b"12345678"
    with pytest.raises(UsageError, match="limit is 9"):
        serialize(b"12345678", max_bytes=9)
    with pytest.raises(ProtocolError, match="limit is 9"):
        deserialize(data, max_bytes=9)


@pytest.mark.parametrize(
    "data",
    [b"", b"\xdd\xff\xff\xff\xff", b"\x01\x02", b"\x81\x90\x00", b"\xd6\xff\0\0\0\0", b"\xd4\x05a"],
    ids=["empty", "unbacked length", "trailing bytes", "list as key", "timestamp", "extension"],
)
def test_malformed_data_is_the_peers_fault(data):
    with pytest.raises(ProtocolError):
        deserialize(data)
