"""An invitation leaves out the offers that its members have, and gives the same group."""

import asyncio
from collections import Counter

import pytest
import torch

from peergrad.averaging._matchmaking import _wire_pb2 as wire
from peergrad.averaging._matchmaking._invitations import InvitationCodec, describe_member
from peergrad.p2p import PeerId
from peergrad.p2p.testing import current_host
from peergrad.utils import ProtocolError

PEERS = [PeerId(bytes([0x12, 32, *[index] * 32])) for index in range(4)]


def offer_of(index, search_id=1):
    return wire.Offer(search_id=search_id, weight=index, metadata=b"%d" % index, addresses=[b"a"])


def knowing(*indices):
    codec = InvitationCodec(full_members=1)
    for index in indices:
        codec.note_offer(PEERS[index], offer_of(index))
    return codec


def invitation_to(round_id):
    members = [describe_member(bytes(peer), offer_of(i), 0.25) for i, peer in enumerate(PEERS)]
    return wire.Invitation(round_id=round_id, topic="topic", probed=2, members=members)


def test_the_offer_that_came_last_is_the_one_that_is_given_in_full():
    leader, full = knowing(3, 1, 0, 2), invitation_to("round")
    leader.note_offer(PEERS[1], offer_of(1))  # A search that goes on keeps its place.
    abridged = leader.abridge(full)
    assert [bool(each.metadata) for each in abridged.members] == [False, False, True, False]
    assert knowing(0, 1, 3).restore(abridged) == full


def test_an_offer_that_is_missing_or_from_another_search_restores_nothing():
    abridged = knowing(0, 1, 2, 3).abridge(invitation_to("round"))
    forgetful, outdated = knowing(0, 1, 2), knowing(0, 1, 2)
    forgetful.forget(PEERS[1])
    outdated.note_offer(PEERS[1], offer_of(1, search_id=0))
    assert [each.restore(abridged) for each in (forgetful, outdated)] == [None, None]


def test_a_member_gets_its_latest_invitation_in_full_once():
    leader = knowing(0, 1, 2, 3)
    for round_id in "first", "second":
        leader.abridge(invitation_to(round_id))
    answers = [leader.take_full(PEERS[1], each) for each in ("first", "second", "second")]
    assert answers == [None, invitation_to("second"), None]


def test_an_invitation_past_the_largest_group_is_refused_before_it_grows():
    member = wire.Member(peer_id=bytes(PEERS[0]), search_id=1, is_abridged=True)
    with pytest.raises(ProtocolError, match="invited 257 members"):
        knowing(0).restore(wire.Invitation(members=[member] * 257))


async def average(sim, peers):
    """Each brings 2,000 bytes of metadata that no compression can shrink."""
    metadata = {peer.id: sim.random.randbytes(2000) for peer in peers}
    tensors = [torch.full((10,), float(index)) for index in range(len(peers))]
    calls = [p.average([x], metadata=metadata[p.id]) for p, x in zip(peers, tensors, strict=True)]
    for result, tensor in zip(await asyncio.gather(*calls), tensors, strict=True):
        assert (result.metadata, result.attempts) == (metadata, 1)
        assert tensor.tolist() == pytest.approx([(len(peers) - 1) / 2] * 10)


@pytest.mark.large
async def test_a_leader_does_not_repeat_the_metadata_of_a_large_group(sim, swarm):
    peers = await swarm.fixed(16)
    before = peers[0].host.bytes_sent
    await average(sim, peers)
    # It sends each member its own offer, and eight in the invitation, where all would make 17.
    assert 9 < (peers[0].host.bytes_sent - before) / 15 / 2000 < 11


@pytest.mark.parametrize("group_size", [None, 16])
async def test_a_member_that_lacks_an_offer_still_takes_part(sim, swarm, monkeypatch, group_size):
    """An idle peer uses up their patience, so the member could lead once the leader is busy."""
    *peers, _ = await swarm.fixed(11, group_size=group_size)
    restored = Counter()
    restore = InvitationCodec.restore

    def restore_forgetfully(codec, invitation):
        restored[current_host()] += 1
        for peer in peers if current_host() is peers[1].host else ():
            codec.forget(peer.id)
        return restore(codec, invitation)

    monkeypatch.setattr(InvitationCodec, "restore", restore_forgetfully)
    await average(sim, peers)
    assert [restored[peer.host] for peer in peers] == [0, 2, 1, 1, 1, 1, 1, 1, 1, 1]
