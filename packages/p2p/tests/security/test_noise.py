"""The handshake proves both ids, and notices any damage."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p import Identity
from peergrad.p2p._security._noise import SUITES, Handshake
from peergrad.utils import ProtocolError


def shake_hands(suite, identities, alter=lambda index, message: message):
    sides = [
        Handshake(suite, identity, Random(index), initiator=index == 0, muxers=["/muxer"])
        for index, identity in enumerate(identities)
    ]
    for index in range(3):
        assert sides[index % 2].our_turn
        sides[1 - index % 2].read_message(alter(index, sides[index % 2].write_message()))
    return sides


@pytest.mark.parametrize("suite", SUITES.values(), ids=list(SUITES))
def test_a_handshake_proves_both_ids_and_agrees_on_keys(suite):
    identities = Identity(), Identity()
    dialler, listener = shake_hands(suite, identities)
    assert (listener.remote_id, dialler.remote_id) == tuple(each.peer_id for each in identities)
    (send, receive), (their_send, their_receive) = dialler.ciphers(), listener.ciphers()
    first, second = send.encrypt(b"same"), send.encrypt(b"same")
    assert first != second
    assert their_receive.decrypt(first) == receive.decrypt(their_send.encrypt(b"same")) == b"same"
    with pytest.raises(ProtocolError, match="altered"):
        their_receive.decrypt(first)


@given(st.integers(0, 2), st.integers(0, 300), st.booleans())
def test_any_damage_to_a_handshake_is_noticed(target, position, cut):
    def damage(index, message):
        if index != target:
            return message
        at = position % len(message)
        return message[:at] if cut else message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :]

    with pytest.raises(ProtocolError):
        shake_hands(SUITES["/noise"], (Identity(), Identity()), damage)


def test_an_id_cannot_be_claimed_without_its_key():
    impostor = Identity()
    impostor._peer_id = Identity().peer_id
    with pytest.raises(ProtocolError, match="signature"):
        shake_hands(SUITES["/noise"], (impostor, Identity()))
