"""A member that is alive, but sends the wrong thing or nothing, gets the blame."""

import asyncio
import math
import re
import struct

import pytest
import torch

from peergrad.averaging._allreduce import _headers
from peergrad.averaging._allreduce._inbound import protocol_id
from peergrad.averaging._allreduce._wire_pb2 import UploadHeader
from peergrad.averaging._channel._chunk_stream import ChunkStream
from peergrad.p2p.testing import current_host

SIZE = 600_000  # Four chunks to a shard.
ROUND_ID_BYTES = 32


def filled(value, size=SIZE):
    return [torch.full((size,), float(value))]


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
@pytest.mark.large_after_first
async def test_a_bad_stream_is_its_senders_fault(
    swarm, monkeypatch, fault, cause, direction, rank, at_chunk
):
    peers = await swarm.fixed(3)
    broken, send = peers.pop(rank), ChunkStream.send

    async def faulty_send(channel, index, data):
        is_upload = channel.stream.is_outbound
        if (
            current_host() is broken.host
            and index == at_chunk
            and is_upload == (direction == "values")
        ):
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


async def assert_excluded(broken, peers, cause):
    its_call = broken.average(filled(100))
    results = await asyncio.gather(*(peer.average(filled(1)) for peer in peers))
    its_call.cancel()
    assert cause in results[0].excluded[broken.id]


@pytest.mark.parametrize("weight", [math.nan, -1])
async def test_a_bad_header_is_its_senders_fault(swarm, monkeypatch, weight):
    *peers, broken = await swarm.fixed(3)

    def faulty_header(**fields):
        return UploadHeader(
            **fields | ({"weight": weight} if current_host() is broken.host else {})
        )

    monkeypatch.setattr(_headers, "UploadHeader", faulty_header)
    await assert_excluded(broken, peers, f"weight is {weight}")


async def test_a_second_stream_is_its_senders_fault(sim, swarm):
    *peers, broken = await swarm.fixed(3)
    repeated = set()

    async def repeat(write):
        extra = await broken.node.open_stream(write.receiver, write.protocol)
        await extra.write(write.data)

    def repeat_each_opening(write):
        is_first = write.protocol == protocol_id("test") and len(write.data) == 1 + ROUND_ID_BYTES
        if write.sender is broken.host and is_first and write.receiver not in repeated:
            repeated.add(write.receiver)
            broken.host.spawn(repeat(write))

    sim.watch_writes(before=repeat_each_opening)
    await assert_excluded(broken, peers, "two streams")


async def test_a_slow_peer_that_keeps_sending_is_kept(sim, swarm):
    peers = [await swarm.add({"bandwidth": speed}) for speed in (1e7, 1e7, 12_000)]
    results = await asyncio.gather(*(peer.average(filled(1), timeout=600) for peer in peers))
    assert (len(results[0].weights), results[0].attempts) == (3, 1)
    assert sim.now > 200
