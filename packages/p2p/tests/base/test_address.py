"""Addresses are read in each form, and bad ones are explained."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p import Address, AsyncNode, PeerId
from peergrad.p2p._base._address import parse_addresses
from peergrad.utils import ProtocolError, UsageError

PEER = "12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"/ip4/10.0.0.1/tcp/80/p2p/{PEER}", f"/ip4/10.0.0.1/tcp/80/p2p/{PEER}"),
        (f" /ip4/10.0.0.1/tcp/80/ipfs/{PEER}/\r\n", f"/ip4/10.0.0.1/tcp/80/p2p/{PEER}"),
        ("10.0.0.1:80", "/ip4/10.0.0.1/tcp/80"),
        (f"10.0.0.1:80/p2p/{PEER}", f"/ip4/10.0.0.1/tcp/80/p2p/{PEER}"),
        ("[0:0::1]:80", "/ip6/::1/tcp/80"),
        ("seed.example:80", "/dns/seed.example/tcp/80"),
        ("/dns6/seed.example/tcp/80", "/dns6/seed.example/tcp/80"),
    ],
)
def test_an_address_reads_as_text_and_as_bytes(text, expected):
    address = Address.parse(text)
    assert str(address) == expected
    assert Address.from_bytes(bytes(address)) == address


def test_an_address_has_the_standard_encoding():
    assert bytes(Address.parse("/ip4/192.0.2.42/tcp/443")).hex() == "04c000022a0601bb"


@given(st.binary(max_size=20), st.sampled_from([b"", b"\x04", b"\x29", b"\x35\x01a\x06\0\1"]))
def test_any_bytes_give_an_address_or_a_protocol_error(tail, head):
    try:
        address = Address.from_bytes(head + tail)
    except ProtocolError:
        return
    assert bytes(address) == head + tail


def test_one_string_may_hold_several_addresses():
    parsed = parse_addresses("peers", "\ufeff\"a:1\", 'b:2'\r\n a:1,")
    assert [str(address) for address in parsed] == ["/dns/a/tcp/1", "/dns/b/tcp/2"]


@pytest.mark.parametrize(
    "paste",
    [
        repr,
        lambda addresses: repr(list(map(str, addresses))),
        lambda addresses: "[[::1]:1, tcp://10.0.0.1:2/]",
        lambda addresses: "\u201c[::1]:1\u201d; `10.0.0.1:2`",
    ],
)
def test_a_printed_list_of_addresses_can_be_pasted(paste):
    addresses = Address.parse("[::1]:1"), Address.parse("10.0.0.1:2")
    assert Address.parse_all(paste(addresses)) == addresses


@pytest.mark.parametrize(
    ("given_peers", "cause"),
    [
        ("localhost", "HOST:PORT"),
        ("localhost:http", "port must be a number"),
        ("localhost:70000", "port must be a number"),
        ("300.1.1.1:80", "not an IPv4 address"),
        ("::1:80", r"\[IPV6\]:PORT"),
        ("/ip4/127.0.0.1/udp/80/quic-v1", "only TCP"),
        ("/ip5/127.0.0.1/tcp/80", "/ip5 is not supported"),
        (f"/ip4/127.0.0.1/tcp/80/p2p/{PEER[:-3]}", "copied whole"),
        ("0.0.0.0:80", "nobody can dial"),
        ("127.0.0.1:0", "nobody can dial"),
        ([("127.0.0.1", 80)], "addresses or strings"),
        (b"127.0.0.1:80", "addresses or strings"),
        (None, "addresses or strings"),
    ],
)
def test_a_bad_address_is_explained_before_the_node_starts(given_peers, cause):
    with pytest.raises(UsageError, match=cause):
        AsyncNode(given_peers)


@pytest.mark.parametrize("kind", [str, Path])
def test_initial_peers_come_from_a_file(tmp_path, kind):
    path = tmp_path / "our seeds.txt"
    path.write_text("# Ours\r\n10.0.0.1:1, 10.0.0.2:2  # At home\r\n\r\n", encoding="utf-8-sig")
    seeds = AsyncNode([kind(path), "10.0.0.3:3"], admission="open").initial_peers
    assert [seed.port for seed in seeds] == [1, 2, 3]
    with pytest.raises(UsageError):  # Such text may be a peer's.
        AsyncNode().add_addresses(PeerId.parse(PEER), kind(path))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "{} is empty"),
        ("# None", "{} has no address"),
        ("10.0.0.1:1 # One\nhost", "entry 2 of {} is a bad address"),
    ],
)
def test_an_address_file_that_is_of_no_use_is_named(tmp_path, text, cause):
    (tmp_path / "seeds").write_text(text)
    with pytest.raises(UsageError, match=cause.format(f"the address file {tmp_path}/seeds")):
        AsyncNode(tmp_path / "seeds")


def test_addresses_are_not_noted_under_the_text_of_an_id():
    with pytest.raises(UsageError, match="for text, use PeerId"):
        AsyncNode().add_addresses(PEER, "10.0.0.1:1")


FOREIGN = [
    f"/ip4/10.0.0.1/udp/80/quic-v1/p2p/{PEER}",
    f"/ip4/10.0.0.1/udp/80/webrtc-direct/certhash/uEiAb/p2p/{PEER}",
    f"/dns4/seed.example/tcp/443/tls/ws/p2p/{PEER}",
    f"/dnsaddr/seed.example/p2p/{PEER}",
    "/ip6zone/eth0/ip6/fe80::1/tcp/80",
    "[fe80::1%eth0]:80",
]


@pytest.mark.parametrize("is_file", [False, True])
def test_a_pasted_list_keeps_what_we_can_dial_and_says_so(tmp_path, caplog, is_file):
    circuit = f"/ip4/10.0.0.1/tcp/80/ipfs/{PEER}/p2p-circuit/ipfs/{PEER}"
    (path := tmp_path / "peers").write_text(text := "\n".join([*FOREIGN, circuit]))
    [address] = Address.parse_all(path if is_file else text)
    assert str(address) == circuit.replace("ipfs", "p2p")
    [warning] = caplog.messages
    assert (
        f"skipping 6 that this node cannot dial, such as this bad address '{FOREIGN[0]}" in warning
    )


@pytest.mark.parametrize(
    "other",
    [
        f"/unix/run/ipfs.sock/p2p/{PEER}",
        f"/onion3/{'a2' * 28}:4001/p2p/{PEER}",
        f"/onion/{'a2' * 8}:4001",
        f"/garlic32/{'a2' * 26}",
        "/memory/1234",
        f"/p2p/{PEER}/p2p-circuit",
        f"/p2p/{PEER}/p2p-circuit/p2p/{PEER}",
        f"/p2p-circuit/p2p/{PEER}",
        f"/webrtc/p2p/{PEER}",
        "/ip4/10.0.0.2/sctp/80",
        "/dns/seed.example/https",
        f"/ip4/10.0.0.2/tcp/80/ipfs/{PEER}/p2p-circuit/webrtc",
    ],
)
def test_a_multiaddr_of_another_transport_is_skipped_by_name(caplog, other):
    assert Address.parse_all(f"{other} 10.0.0.1:80") == (Address.parse("10.0.0.1:80"),)
    [warning] = caplog.messages
    assert f"skipping 1 that this node cannot dial, such as this bad address '{other}'" in warning


@pytest.mark.parametrize(
    "mistake",
    [
        "/ipv4/10.0.0.2/tcp/80",
        "/ip4/10.0.0.2/tpc/80",
        f"/ip4/10.0.0.2/tcp/80/p2p/{PEER}/p2p-circut/p2p/{PEER}",
        f"/p2p/{PEER}",  # A stray space has cut it off, and the address would accept any peer.
        "/unx/run/ipfs.sock",
    ],
)
def test_a_typing_mistake_in_a_list_is_refused_by_name(mistake):
    with pytest.raises(UsageError, match=f"bad address '{mistake}'"):
        Address.parse_all(f"10.0.0.1:80 {mistake}")


@pytest.mark.parametrize(
    ("index", "cause"), [(0, "only TCP"), (2, "WebSocket"), (3, "TXT"), (4, "zone"), (5, "zone")]
)
def test_an_address_that_we_cannot_use_is_an_error_if_it_is_alone_or_to_listen_on(index, cause):
    with pytest.raises(UsageError, match=cause):
        AsyncNode(FOREIGN[index])
    with pytest.raises(UsageError, match=cause):
        AsyncNode(listen=["127.0.0.1:0", FOREIGN[index]])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "beyond loopback"), ({"listen": "0.0.0.0:0", "announce": "a.example:1"}, "only one of")],
)
def test_port_mapping_needs_something_to_map(options, cause):
    with pytest.raises(UsageError, match=cause):
        AsyncNode(port_mapping=True, admission="open", **options)
