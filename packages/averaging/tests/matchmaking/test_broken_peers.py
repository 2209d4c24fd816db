"""Matchmaking goes on past bad messages, and peers that cannot reach each other."""

import asyncio
import math

import pytest
import torch

from peergrad.averaging import RoundTimeoutError
from peergrad.averaging._averager import _averager
from peergrad.averaging._group._group import encode_addresses
from peergrad.averaging._matchmaking import _wire_pb2 as wire
from peergrad.p2p.testing import current_host

SIZE = 600_000  # Four chunks to a shard.


def filled(value, size=SIZE):
    return [torch.full((size,), float(value))]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"weight": -1}, "its weight must be"),
        ({"weight": math.inf}, "its weight must be"),
        ({"bandwidth": math.nan}, "its bandwidth must be"),
        ({"bandwidth": -5}, "its bandwidth must be"),
        ({"metadata": b"\xc1"}, "bad metadata"),
        ({"addresses": [bytes(8)] * 1000}, "its addresses take"),
    ],
)
async def test_a_bad_offer_is_named_and_the_rest_go_on(swarm, monkeypatch, caplog, fields, cause):
    *peers, broken = await swarm.fixed(3)

    def faulty_offer(**sound):
        return wire.Offer(**sound | (fields if current_host() is broken.host else {}))

    monkeypatch.setattr(_averager, "Offer", faulty_offer)
    its_call = broken.average(filled(100, 10))
    results = await asyncio.gather(*(peer.average(filled(1, 10)) for peer in peers))
    its_call.cancel()
    assert results[0].weights.keys() == {peer.id for peer in peers}
    assert f"{broken.id}: {cause}" in caplog.text


async def test_an_address_of_an_unknown_transport_is_left_out(swarm, monkeypatch):
    quic = bytes.fromhex("040a000001 91020fa1 cd03")
    peers = await swarm.fixed(2)
    monkeypatch.setattr(_averager, "encode_addresses", lambda ours: [*encode_addresses(ours), quic])
    forming = [peer.averager.form_group(filled(1, 10), timeout=10) for peer in peers]
    group, _ = await asyncio.gather(*forming)
    assert group.addresses == {peer.id: peer.node.addresses for peer in peers}


@pytest.mark.parametrize(
    ("ranks", "cause"), [([0, 1, 1], "listed twice"), ([0], "lacks us"), ([1, 0], "first member")]
)
async def test_a_bad_invitation_is_named(swarm, caplog, ranks, cause):
    leader, member = peers = await swarm.fixed(2)
    members = [wire.Member(peer_id=bytes(peers[i].id), share=1, metadata=b"\xc0") for i in ranks]
    invitation = wire.Invitation(round_id="round", members=members)
    answer = wire.LeaderAnswer(invitation=invitation).SerializeToString()
    leader.averager._membership.send(member.id, "answer", answer)
    await asyncio.sleep(1)
    assert cause in caplog.text
    await asyncio.gather(*(peer.average(filled(1, 10)) for peer in peers))


@pytest.mark.parametrize("pair", [(0, 1), (0, 3), (2, 3)], ids=str)
@pytest.mark.usefixtures("no_detours")
async def test_a_pair_that_nobody_can_connect_does_not_block_the_group(sim, swarm, pair):
    peers = await swarm.fixed(4, min_peers=3)
    sim.partition([peers[pair[0]].host], [peers[pair[1]].host])
    for limit in (30, 12, 12):
        calls = [peer.average(filled(1, 10), timeout=limit) for peer in peers]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        [left_out] = [i for i, each in enumerate(outcomes) if isinstance(each, RoundTimeoutError)]
        assert left_out in pair
    sim.heal()
    await asyncio.sleep(20)
    results = await asyncio.gather(*(peer.average(filled(1, 10)) for peer in peers))
    assert len(results[0].weights) == 4


@pytest.mark.usefixtures("no_detours")
async def test_peers_that_are_here_but_unreachable_are_told_apart_from_nobody(swarm):
    one, other = await swarm.of(2)
    swarm.sim.partition([one.host], [other.host])
    await asyncio.sleep(30)
    with pytest.raises(RoundTimeoutError, match="1 other peers are here but unreachable"):
        await one.average(filled(1, 10), timeout=20)
