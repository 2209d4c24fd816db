"""Members that are alive but send the wrong thing, send nothing, or cannot reach each other."""

import asyncio
import gc
import math
import re
import struct

import pytest
import torch

from peergrad.averaging import RoundTimeoutError
from peergrad.averaging._allreduce._all_reduce import Exchange
from peergrad.averaging._allreduce._chunk_stream import ChunkStream
from peergrad.averaging._commit._table import CommitTable
from peergrad.averaging._matchmaking import _wire_pb2 as wire
from peergrad.p2p.testing._loop import current_process

SIZE = 600_000  # Four chunks to a share.


def filled(value, size=SIZE):
    return [torch.full((size,), float(value))]


def is_running_on(peer):
    return current_process.get() is peer.host._process


async def truncate(send, channel, index, data):
    await channel.stream.write(struct.pack(">II", index, len(data)) + data[:100])
    channel.stream.close_write()
    await asyncio.Future()


async def duplicate(send, channel, index, data):
    await send(channel, index, data)
    await send(channel, index, data)


async def oversize(send, channel, index, data):
    await send(channel, index, memoryview(bytes(data) * 2))


async def misorder(send, channel, index, data):
    await send(channel, index + 1, data)


async def poison(send, channel, index, data):
    await send(channel, index, memoryview(b"\xff" * len(data)))


async def stall(send, channel, index, data):
    await asyncio.Future()


FAULTS = [
    (truncate, "too early"),
    (duplicate, "in place of|more than its chunks"),
    (oversize, "in place of"),
    (misorder, "in place of"),
    (poison, "NaN"),
    (stall, "sent no data"),
]


@pytest.mark.parametrize(("rank", "at_chunk"), [(0, 1), (2, 3)])
@pytest.mark.parametrize("direction", ["values", "means"])
@pytest.mark.parametrize(("fault", "cause"), FAULTS, ids=[fault.__name__ for fault, _ in FAULTS])
async def test_a_bad_stream_is_its_senders_fault(
    swarm, monkeypatch, fault, cause, direction, rank, at_chunk
):
    peers = await swarm.fixed(3)
    broken, send = peers.pop(rank), ChunkStream.send

    async def faulty_send(channel, index, data):
        is_upload = channel.stream._connection.is_ours(channel.stream._id)
        if is_running_on(broken) and index == at_chunk and is_upload == (direction == "values"):
            return await fault(send, channel, index, data)
        return await send(channel, index, data)

    monkeypatch.setattr(ChunkStream, "send", faulty_send)
    inputs, its_input = [filled(1), filled(2)], filled(100)
    its_call = broken.average(its_input)
    results = await asyncio.gather(*map(lambda peer, x: peer.average(x), peers, inputs))
    its_call.cancel()
    assert all(torch.equal(tensor, filled(1.5)[0]) for [tensor] in inputs)
    assert torch.equal(its_input[0], filled(100)[0])
    assert list(results[0].excluded) == [broken.id]
    assert re.search(f"{broken.id}.*({cause})", results[0].excluded[broken.id])


@pytest.mark.parametrize("fault", ["two streams", "weight is nan", "weight is -1"])
async def test_a_bad_opening_is_its_senders_fault(swarm, monkeypatch, fault):
    *peers, broken = await swarm.fixed(3)
    upload = Exchange._upload

    async def faulty_upload(exchange, reducer):
        if is_running_on(broken):
            header = exchange._opening.our_header
            if fault == "two streams":
                extra = await exchange._open_stream(reducer)
                await extra.write_message(header.SerializeToString())
            else:
                header.weight = float(fault.split()[-1])
        await upload(exchange, reducer)

    monkeypatch.setattr(Exchange, "_upload", faulty_upload)
    its_call = broken.average(filled(100))
    results = await asyncio.gather(*(peer.average(filled(1)) for peer in peers))
    its_call.cancel()
    assert fault in results[0].excluded[broken.id]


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
    search = broken.averager._search

    def faulty_search(*arguments):
        made = search(*arguments)
        made.offer.MergeFrom(wire.Offer(**fields))
        return made

    monkeypatch.setattr(broken.averager, "_search", faulty_search)
    its_call = broken.average(filled(100, 10))
    results = await asyncio.gather(*(peer.average(filled(1, 10)) for peer in peers))
    its_call.cancel()
    assert results[0].weights.keys() == {peer.id for peer in peers}
    assert f"{broken.id}: {cause}" in caplog.text


async def test_an_address_of_an_unknown_transport_is_left_out(swarm, monkeypatch):
    quic = bytes.fromhex("040a000001 91020fa1 cd03")
    peers = await swarm.fixed(2)
    search = peers[1].averager._search

    def later_search(*arguments):
        made = search(*arguments)
        made.offer.addresses.append(quic)
        return made

    monkeypatch.setattr(peers[1].averager, "_search", later_search)
    forming = [peer.averager.form_group(filled(1, 10), timeout=10) for peer in peers]
    group, _ = await asyncio.gather(*forming)
    assert group.addresses == {peer.id: peer.averager._node.addresses for peer in peers}


@pytest.mark.parametrize(
    ("ranks", "cause"), [([0, 1, 1], "listed twice"), ([0], "lacks us"), ([1, 0], "first member")]
)
async def test_a_bad_invitation_is_named(swarm, caplog, ranks, cause):
    leader, member = peers = await swarm.fixed(2)
    members = [wire.Member(peer_id=bytes(peers[i].id), share=1, metadata=b"\xc0") for i in ranks]
    invitation = wire.Invitation(round_id="round", members=members)
    answer = wire.Answer(invitation=invitation).SerializeToString()
    leader.averager._membership.send(member.id, "answer", answer)
    await asyncio.sleep(1)
    assert cause in caplog.text
    await asyncio.gather(*(peer.average(filled(1, 10)) for peer in peers))


async def test_a_slow_peer_that_keeps_sending_is_kept(sim, swarm):
    peers = [await swarm.add({"bandwidth": speed}) for speed in (1e7, 1e7, 12_000)]
    results = await asyncio.gather(*(peer.average(filled(1), timeout=600) for peer in peers))
    assert (len(results[0].weights), results[0].attempts) == (3, 1)
    assert sim.now > 200


@pytest.mark.parametrize("pair", [(0, 1), (0, 3), (2, 3)], ids=str)
async def test_one_unreachable_pair_does_not_block_the_group(sim, swarm, pair):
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


async def test_peers_that_are_here_but_unreachable_are_told_apart_from_nobody(swarm):
    one, other = await swarm.of(2)
    swarm.sim.partition([one.host], [other.host])
    await asyncio.sleep(30)
    with pytest.raises(RoundTimeoutError, match="1 other peers are here but unreachable"):
        await one.average(filled(1, 10), timeout=20)


async def test_a_timeout_in_doubt_names_the_round(swarm, monkeypatch):
    leader, member = await swarm.fixed(2)
    finish = CommitTable.finish

    def finish_and_freeze_the_leader(ledger, round_id, digest):
        if is_running_on(leader):
            leader.host.freeze()
        finish(ledger, round_id, digest)

    monkeypatch.setattr(CommitTable, "finish", finish_and_freeze_the_leader)
    tensors, leading = filled(1, 10), leader.average(filled(3, 10))
    with pytest.raises(RoundTimeoutError) as caught:
        await member.average(tensors, timeout=2)
    leader.host.thaw()
    assert caught.value.round_id == member.averager.round_in_doubt == (await leading).id
    assert await member.averager.was_committed(caught.value.round_id)
    assert tensors[0][0] == 1


async def test_abandoned_rounds_leave_nothing_behind(swarm):
    peers, inputs = await swarm.fixed(3, {"bandwidth": 1e7}), [filled(1, 30_000) for _ in range(3)]

    async def abandon(rounds):
        for _ in range(rounds):
            calls = [peer.average(x) for peer, x in zip(peers, inputs, strict=True)]
            await asyncio.sleep(0.012)
            assert all(peer.averager.in_round for peer in peers)
            for call in calls:
                call.cancel()
            await asyncio.sleep(0.1)
        await asyncio.sleep(700)  # Verdicts are remembered for ten minutes.
        await asyncio.gather(*map(lambda peer, x: peer.average(x), peers, inputs))
        await asyncio.sleep(1)
        gc.collect()
        return len(asyncio.all_tasks()), len(gc.get_objects())

    tasks, objects = await abandon(5)
    tasks_after, objects_after = await abandon(200)
    assert tasks_after == tasks
    assert objects_after - objects < 100


async def test_aborted_rounds_hold_no_buffers_for_the_garbage_collector(swarm):
    peers, inputs = await swarm.fixed(3, {"bandwidth": 1e7}), [filled(1) for _ in range(3)]

    async def abandon_and_list_buffers():
        calls = [peer.average(x) for peer, x in zip(peers, inputs, strict=True)]
        await asyncio.sleep(0.1)
        for call in calls:
            call.cancel()
        await asyncio.sleep(1)
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu]
        return {each.untyped_storage().data_ptr() for each in tensors if each.dtype == torch.uint8}

    gc.disable()
    try:
        first = await abandon_and_list_buffers()
        assert await abandon_and_list_buffers() == first
    finally:
        gc.enable()
