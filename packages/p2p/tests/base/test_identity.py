"""Peer ids and key files are read in each form, and damaged ones are refused."""

import base64
from unittest.mock import Mock

import pytest

from peergrad.p2p import AsyncNode, Identity, PeerId
from peergrad.utils import UsageError

PEER = "12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"
PUBLIC_KEY = "1ed1e8fae2c4a144b8be8fd4b47bf3d3b34b871c3cacf6010f0e42d474fce27e"
KEY_FILE = bytes.fromhex(
    "080112407e0830617c4a7de83925dfb2694556b12936c477a0e1feb2e148ec9da60fee7d" + PUBLIC_KEY
)
# kubo's `ipfs cid format` gave these.
CIDS = [
    "k51qzi5uqu5dhdmyb9bd18pypu2wp5lpv2xnskfmrqa4lb5knqryrotb05e7or",
    "BAFZAAJAIAEJCAL72GWUZ2OR47OYXXN6B3RKWDMMKRXGKJXZY3RQT5KCZYN7LCM3L",
    "f01720024080112202ffa35a99d3a3cfbb17bb7c1dc5561b18a8dcca4df38dc613ea859c37eb1336b",
    "z5AanNVJCxnJ4fhdT9DsSUYvwjgHpsJ4pn4bueg8bvDe6b1tDj9rmdk",
    "uAXIAJAgBEiAv-jWpnTo8-7F7t8HcVWGxio3MpN843GE-qFnDfrEzaw",
]


def test_a_peer_id_reads_in_each_form():
    assert str(PeerId.parse(PEER)) == PEER
    assert PeerId(bytes(PeerId.parse(PEER))) == PeerId.parse(PEER)
    as_cid = PeerId.parse("bafzbeie5745rpv2m6tjyuugywy4d5ewrqgqqhfnf445he3omzpjbx5xqxe")
    assert str(as_cid) == "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


@pytest.mark.parametrize("cid", CIDS)
def test_a_peer_id_reads_as_a_cid_in_each_base(cid):
    assert PeerId.parse(cid) == PeerId.parse(PEER)


@pytest.mark.parametrize("text", ["", PEER[:-1], PEER + "A", PEER.replace("D", "0"), "bafy", None])
def test_a_damaged_peer_id_is_refused(text):
    with pytest.raises(UsageError, match="not a peer id"):
        PeerId.parse(text)


@pytest.mark.parametrize(
    "data", [b"", b"\0", b"\0\0", b"\0\2a", b"\0\1a", b"\x12\x01a", bytes(300)]
)
def test_other_bytes_are_no_peer_id(data):
    with pytest.raises(UsageError, match="not a peer id"):
        PeerId(data)


@pytest.mark.parametrize(
    "content",
    [
        KEY_FILE,
        KEY_FILE + b"\r\n",
        base64.encodebytes(KEY_FILE),
        base64.encodebytes(KEY_FILE).decode().replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=["raw", "line-end", "base64", "marked"],
)
def test_a_libp2p_key_file_opens(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    assert bytes(Identity.from_file(tmp_path / "key").peer_id).hex() == "002408011220" + PUBLIC_KEY


@pytest.mark.parametrize("has_links", [True, False])
def test_a_missing_key_file_is_made_private_and_kept(tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr("os.link", Mock(side_effect=PermissionError))
    path = tmp_path / "peer.key"
    assert AsyncNode(identity=path).peer_id == AsyncNode(identity=str(path)).peer_id
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("content", [b"", b"text", KEY_FILE[:-1], KEY_FILE[:-1] + b"\0"])
def test_a_damaged_key_file_is_left_alone(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(UsageError, match="left as it is"):
        Identity.from_file(tmp_path / "key")
    assert (tmp_path / "key").read_bytes() == content
