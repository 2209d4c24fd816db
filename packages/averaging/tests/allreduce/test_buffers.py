"""Rounds that carry a model's buffers."""

import asyncio
import math
import re

import pytest
import torch

from peergrad.averaging import Averager, FixedPeers, Group, NoContributorsError
from peergrad.averaging._allreduce._inbound import protocol_id
from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._allreduce._wire_pb2 import HeaderMessage
from peergrad.averaging._averager._limits import AveragerLimits
from peergrad.averaging._channel._chunk_stream import ChunkStream
from peergrad.averaging._group._schema import describe_difference
from peergrad.averaging._tensors._module_buffers import MAX_BUFFERS, decode_mask, encode_mask
from peergrad.p2p import Node
from peergrad.p2p.testing import current_host
from peergrad.utils import MismatchError, UsageError, serialize

ALWAYS_SHARDED = AveragerLimits(all_reduce=AllReduceLimits(max_whole_members=0))


def filled(value, size=1000, dtype=torch.float32):
    return torch.full((size,), value, dtype=dtype)


def scalars(*values):
    return [torch.tensor(value) for value in values]


def values_of(buffers):
    return [buffer.item() for buffer in buffers]


def start(peers, buffers, changed=None, weights=None, tensors=None, **options):
    """Takes each list by peer."""
    return [
        peer.average(
            tensors[rank] if tensors else [filled(rank)],
            buffers=buffers[rank],
            changed=changed and changed[rank],
            weight=weights and weights[rank],
            **options,
        )
        for rank, peer in enumerate(peers)
    ]


async def average(*arguments, **options):
    first, *others = await asyncio.gather(*start(*arguments, **options))
    assert all(result == first for result in others)
    return first


async def test_floats_take_the_weighted_mean_with_the_same_bytes_everywhere(swarm):
    def buffers_of(seed):
        values = torch.randn(300_000, generator=torch.Generator().manual_seed(seed))
        return [
            values.clone(),
            values[:3500].reshape(50, 70).clone().t(),
            values[0].clone(),
            values[:0].clone(),
            values[:9].clone().requires_grad_(),
            *(values[:777].to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64)),
        ]

    peers, buffers = await swarm.fixed(3), [buffers_of(seed) for seed in range(3)]
    tensors = [[filled(value)] for value in (0, 100, 4)]
    result = await average(peers, buffers, weights=[1, 0, 3], tensors=tensors)
    assert result.changed == tuple(range(8))
    assert all(torch.equal(tensor, filled(3)) for [tensor] in tensors)
    for index, (first, last) in enumerate(zip(buffers_of(0), buffers_of(2), strict=True)):
        mean = (first.double() + 3 * last.double()) / 4
        torch.testing.assert_close(buffers[0][index], mean.to(first.dtype))
        assert all(torch.equal(each[index], buffers[0][index]) for each in buffers)


async def test_integers_and_bools_take_the_exact_maximum_over_the_contributors(swarm):
    signs = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    limits = [torch.iinfo(getattr(torch, name)) for name in signs]

    def buffers_of(high, low, bools):
        integers = [
            torch.tensor([each.max - high, each.min + low] * 400, dtype=getattr(torch, each.dtype))
            for each in limits
        ]
        return [*integers, torch.tensor(bools, dtype=torch.bool)]

    buffers = [
        buffers_of(1, 0, [1, 0, 1, 0]),
        buffers_of(2, 1, [0, 1, 1, 0]),
        buffers_of(0, 9, [1, 1, 1, 1]),
    ]
    await average(await swarm.fixed(3), buffers, weights=[1, 100, 0])
    expected = [each.tolist() for each in buffers_of(1, 1, [1, 1, 1, 0])]
    assert all([buffer.tolist() for buffer in each] == expected for each in buffers)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16, torch.bool], ids=str)
async def test_chunks_of_integers_may_span_buffers_of_any_strides(swarm, dtype):
    def buffers_of(values):
        values = values.to(dtype)
        return [values[:700].clone(), values[700].clone(), values[701:].clone()[::2]]

    values = torch.randint(2, (3, 3000), generator=torch.Generator().manual_seed(0))
    buffers = list(map(buffers_of, values))
    await average(await swarm.fixed(3), buffers)
    expected = [each.tolist() for each in buffers_of(values.amax(0))]
    assert all([buffer.tolist() for buffer in each] == expected for each in buffers)


async def test_any_byte_but_zero_counts_as_true(swarm):
    raw = [torch.tensor(each, dtype=torch.uint8) for each in ([0, 2, 0], [0, 1, 255])]
    await average(await swarm.fixed(2), [[each.view(torch.bool)] for each in raw])
    assert [each.tolist() for each in raw] == [[0, 1, 1]] * 2


async def test_what_any_contributor_changed_travels_from_all_of_them(swarm):
    peers = await swarm.fixed(4)
    buffers = [scalars(3.0 * rank, 10 - rank, 1.0 * rank, rank) for rank in range(4)]
    result = await average(peers, buffers, [[0], {1}, (), [2, 3]], weights=[1, 1, 1, 0])
    assert result.changed == (0, 1)
    assert list(map(values_of, buffers)) == [[3, 10, rank, rank] for rank in range(4)]


async def test_each_round_has_its_own_changed_buffers(swarm):
    peers = await swarm.fixed(2)
    for changed in [(0,), (1,), (), (0, 1, 2), (2,)]:
        buffers = [scalars(0.0, 10.0, 20), scalars(2.0, 12.0, 21)]
        assert (await average(peers, buffers, [(), changed])).changed == changed
        pairs = enumerate([(0, 1), (10, 11), (20, 21)])
        assert values_of(buffers[0]) == [pair[index in changed] for index, pair in pairs]
    assert (await average(peers, [(), ()])).changed == ()


async def test_a_lone_peer_keeps_its_buffers(swarm):
    buffers = scalars(0.5, 2**60 + 1, True)
    result = await average(await swarm.fixed(1, min_peers=1), [iter(buffers)], weights=[3])
    assert (result.changed, values_of(buffers)) == ((0, 1, 2), [0.5, 2**60 + 1, True])


async def test_unchanged_buffers_may_be_anything_and_are_not_touched(swarm):
    def constants():
        return [
            filled(-math.inf),
            filled(math.nan),
            filled(1, dtype=torch.complex64),
            filled(1).to(torch.float8_e4m3fn),
            filled(1).to_sparse(),
            torch.ones(1).expand(2**40),  # Any copy of it would fail, as would any read of these.
            torch.empty(2**40, device="meta"),
        ]

    buffers = [[*constants(), *scalars(value)] for value in (1.0, 3.0)]
    versions = [buffer._version for buffer in buffers[1][:-1]]
    result = await average(await swarm.fixed(2), buffers, [[7], []])
    assert (result.changed, len(result.weights)) == ((7,), 2)
    assert [each[7].item() for each in buffers] == [2, 2]
    assert [buffer._version for buffer in buffers[1][:-1]] == versions


async def test_only_changed_buffers_cost_traffic(swarm):
    peers = await swarm.fixed(2, limits=ALWAYS_SHARDED)
    many = [torch.empty(size, device="meta") for size in range(5000)]

    async def traffic(buffers, changed):
        before = peers[0].host.bytes_sent
        result = await average(peers, buffers, [changed] * 2)
        await asyncio.sleep(0.1)
        return peers[0].host.bytes_sent - before, result.bytes_sent

    plain, plain_data = await traffic([(), ()], None)
    buffers = [[*many, filled(1, 25_000)] for _ in peers]
    await traffic(buffers, [])  # This one sends the new shapes.
    unchanged, unchanged_data = await traffic(buffers, [])
    changed, changed_data = await traffic(buffers, [5000])
    assert (plain_data, unchanged_data, changed_data) == (4000, 4000, 104_000)
    assert unchanged - plain < 100
    assert changed - unchanged == pytest.approx(100_000, abs=500)


@pytest.mark.parametrize(
    ("changed", "size", "trips"),
    [
        ([[0], [0]], 1000, 1),
        ([[0, 1], [0]], 1000, 1),
        ([[], [0]], 1000, 2),
        ([[], []], 1000, 1),
        ([[0], [0]], 100_000, 0),
        ([[0], []], 100_000, 1),
    ],
    ids=str,
)
async def test_buffers_add_few_one_way_trips_and_overlap_with_the_tensors(
    sim, swarm, changed, size, trips
):
    peers = await swarm.fixed(2, {"delay": 0.025, "bandwidth": 1e6}, limits=ALWAYS_SHARDED)

    async def duration(buffers, changed):
        await asyncio.sleep(0.5)
        started_at, group = sim.now, Group(id=str(sim.now), members=[peer.id for peer in peers])
        tensors = [[filled(1, size)] for _ in peers]
        await average(peers, buffers, changed, tensors=tensors, group=group)
        return sim.now - started_at

    await duration([(), ()], None)
    plain = await duration([(), ()], None)
    buffers = [[filled(1, 512), filled(1, 512, torch.int8)] for _ in peers]  # Both get a shard.
    with_buffers = await duration(buffers, changed)
    assert round((with_buffers - plain) / 0.05) == trips


async def test_buffers_are_not_clipped_and_do_not_count_in_the_norm(swarm):
    peers = await swarm.fixed(3, clip=1)
    tensors, buffers = [[filled(x)] for x in (1, 1, 8)], [scalars(x) for x in (3e6, 0.0, 3.0)]
    result = await average(peers, buffers, tensors=tensors)
    assert result.clipped == {peers[2].id: pytest.approx(1 / 8)}
    torch.testing.assert_close(tensors[0][0], filled(1))
    assert list(map(values_of, buffers)) == [[1_000_001]] * 3


@pytest.mark.parametrize("poison", [math.nan, -math.inf])
@pytest.mark.parametrize("its_changed", [[0, 1], [0]], ids=["by itself", "by another"])
async def test_a_changed_buffer_that_is_not_finite_skips_its_holder(swarm, poison, its_changed):
    peers = await swarm.fixed(3)
    buffers = [scalars(7.0, poison), scalars(1.0, 1.0), scalars(2.0, 3.0)]
    tensors = [[filled(value)] for value in (100, 1, 3)]
    result = await average(peers, buffers, [its_changed, [1], []], tensors=tensors, retry=False)
    assert result.excluded == {peers[0].id: "its buffer 1 holds NaN or infinity"}
    assert result.weights == {peers[1].id: 1, peers[2].id: 1}
    assert result.changed == (1,)
    assert list(map(values_of, buffers)) == [[7, 2], [1, 2], [2, 2]]
    assert all(torch.equal(tensor, filled(2)) for [tensor] in tensors)


async def test_a_peer_with_no_weight_needs_no_finite_buffers(swarm):
    buffers = [scalars(math.nan), scalars(2.0)]
    result = await average(await swarm.fixed(2), buffers, weights=[0, 1])
    assert (result.excluded, values_of(buffers[0])) == ({}, [2])


async def test_if_the_buffers_skip_everyone_nothing_is_written(swarm):
    buffers = [scalars(1.0, math.inf), scalars(math.inf, 2.0)]
    for call in start(await swarm.fixed(2), buffers, [[0], [1]]):
        with pytest.raises(NoContributorsError, match=r"buffer 1 holds NaN.*buffer 0 holds NaN"):
            await call
    assert list(map(values_of, buffers)) == [[1, math.inf], [math.inf, 2]]


@pytest.mark.parametrize("weight", [0, 1])
async def test_a_peer_that_cannot_write_a_changed_buffer_is_told_and_the_rest_go_on(swarm, weight):
    peers, tensors = await swarm.fixed(3), [[filled(value)] for value in (9, 1, 3)]
    buffers = [[torch.ones(1).expand(1000)], [filled(1)], [filled(3)]]
    its_call, *calls = start(peers, buffers, [[], [0], []], [weight, 1, 1], tensors)
    with pytest.raises(UsageError, match="another peer changed buffer 0, but here it is expanded"):
        await its_call
    assert all(len(result.weights) == 2 for result in await asyncio.gather(*calls))
    assert [tensor[0].item() for [tensor] in tensors] == [9, 2, 2]
    assert [buffer[0].item() for [buffer] in buffers] == [1, 2, 2]


@pytest.mark.parametrize("fault", ["crash", "freeze", "cancel"])
@pytest.mark.parametrize("victim", [0, 2])
async def test_a_fault_amid_the_buffers_leaves_no_trace_of_its_victim(swarm, fault, victim):
    peers = await swarm.fixed(3, {"bandwidth": 1e6})
    tensors = [[filled(3**rank)] for rank in range(3)]
    buffers = [[filled(3**rank, 200_000), *scalars(rank, rank)] for rank in range(3)]
    changed = [[0, 1, 2] if rank == victim else [0, 1] for rank in range(3)]
    calls = start(peers, buffers, changed, tensors=tensors)
    await asyncio.sleep(0.7)
    lost, lost_call = peers[victim], calls.pop(victim)
    assert lost.averager.in_round
    {"crash": lost.host.crash, "freeze": lost.host.freeze, "cancel": lost_call.cancel}[fault]()
    first, second = await asyncio.gather(*calls)
    lost_call.cancel()
    assert (first, first.changed, list(first.excluded)) == (second, (0, 1), [lost.id])
    for rank in range(3):
        mean = 3**rank if rank == victim else (13 - 3**victim) / 2
        largest = rank if rank == victim else max({0, 1, 2} - {victim})
        assert torch.equal(tensors[rank][0], filled(mean))
        assert torch.equal(buffers[rank][0], filled(mean, 200_000))
        assert values_of(buffers[rank][1:]) == [largest, rank]


async def test_a_group_formed_ahead_learns_what_changed_only_in_its_round(swarm):
    peers = await swarm.fixed(2)
    buffers = [scalars(1.0, 1j), scalars(3.0, 2j)]
    group, _ = await asyncio.gather(
        *(
            peer.host.spawn(peer.averager.form_group([filled(0)], buffers=each))
            for peer, each in zip(peers, buffers, strict=True)
        )
    )
    result = await average(peers, buffers, [[0], []], group=group)
    assert (result.id, list(map(values_of, buffers))) == (group.id, [[2, 1j], [2, 2j]])


def test_the_blocking_averager_carries_buffers():
    buffers = [scalars(1.0, 5, 0.0), scalars(3.0, 4, 1.0)]
    with Node() as one, Node() as other:
        addresses = [one.addresses[0], other.addresses[0]]
        with (
            Averager(FixedPeers(one, addresses), "test") as first,
            Averager(FixedPeers(other, addresses), "test") as second,
        ):
            future = first.submit([filled(1)], buffers=buffers[0], changed=[0])
            result = second.average([filled(1)], buffers=buffers[1], changed=[1])
            assert (future.result(), result.changed) == (result, (0, 1))
    assert list(map(values_of, buffers)) == [[2, 5, 0], [2, 5, 1]]


@pytest.mark.parametrize(
    ("count", "odd", "cause"),
    [
        (3, [filled(0, 2)], r"buffer 2 is float32 \[2\], not float32 \[1\]"),
        (3, [filled(0, 1, torch.int32)], r"buffer 2 is int32 \[1\], not float32 \[1\]"),
        (1, [], "the number of buffers is 0, not 1"),
        (1000, [filled(0, 2)], "one of the buffers 992 to 999 has another shape or dtype"),
    ],
)
async def test_a_peer_with_other_buffers_is_told_which(swarm, count, odd, cause):
    peers, usual = await swarm.fixed(3), [filled(0, 1)] * count
    *calls, odd_call = start(peers, [usual, usual, usual[1:] + odd], [[]] * 3)
    with pytest.raises(MismatchError, match=cause):
        await odd_call
    assert all(list(result.excluded) == [peers[2].id] for result in await asyncio.gather(*calls))


@pytest.mark.parametrize("buffers", [[1], [1, 2], ["1", ()], [1, (), 1], [1, ()]], ids=str)
def test_malformed_schemas_of_buffers_are_called_so(buffers):
    sound = serialize([{}, [], 1, ("bool []",)])
    assert "malformed" in describe_difference(serialize([{}, [], *buffers]), sound)


@pytest.mark.parametrize("changed", [set(), {0}, {7}, {8}, {0, 9, 15}, set(range(16))], ids=str)
def test_a_mask_takes_a_bit_a_buffer(changed):
    mask = encode_mask(changed, 16)
    assert len(mask) <= 2
    assert decode_mask(mask, [filled(0)] * 16) == changed


async def assert_blamed(broken, peers, cause, changed):
    """The broken peer would move every value, and the others must end as if it were not there."""
    buffers = [scalars(1.0, False, 1j), scalars(3.0, False, 1j), scalars(100.0, True, 1j)]
    *calls, its_call = start([*peers, broken], buffers, changed)
    results = await asyncio.gather(*calls)
    its_call.cancel()
    assert list(results[0].excluded) == [broken.id]
    assert re.search(f"{broken.id}.*{cause}", results[0].excluded[broken.id])
    assert list(map(values_of, buffers)) == [[2, False, 1j], [2, False, 1j], [100, True, 1j]]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (b"\x09", "goes beyond the 3"),
        (b"\x01\x00", "goes beyond the 3"),
        (b"\x05", "buffer 2 as changed, but torch.complex64"),
    ],
)
async def test_a_bad_mask_is_its_senders_fault(swarm, monkeypatch, mask, cause):
    *peers, broken = await swarm.fixed(3)

    def faulty_encode(*arguments):
        return mask if current_host() is broken.host else encode_mask(*arguments)

    monkeypatch.setattr("peergrad.averaging._allreduce._headers.encode_mask", faulty_encode)
    await assert_blamed(broken, peers, cause, [[0, 1]] * 3)


def withhold(monkeypatch, sender, receiver, kind):
    channel = sender.averager._session._headers
    send = channel.send

    def faulty_send(peer, message):
        if peer != receiver.id or not HeaderMessage.FromString(message).HasField(kind):
            send(peer, message)

    monkeypatch.setattr(channel, "send", faulty_send)


async def test_a_confirmation_that_is_withheld_from_one_is_its_senders_fault(swarm, monkeypatch):
    *peers, broken = await swarm.fixed(3)
    withhold(monkeypatch, broken, peers[1], "confirmation")
    await assert_blamed(broken, peers, "no confirmation", [[0, 1], [0, 1], []])


@pytest.mark.parametrize("changed", [[[0, 1]] * 3, [[0, 1], [], []]], ids=["alike", "unlike"])
async def test_a_member_that_waits_for_a_header_is_not_blamed(swarm, monkeypatch, changed):
    *peers, broken = await swarm.fixed(3)
    withhold(monkeypatch, broken, peers[1], "header")
    await assert_blamed(broken, peers, "sent nothing", changed)


async def test_a_member_that_waits_for_a_stream_is_not_blamed(swarm, monkeypatch):
    *peers, broken = await swarm.fixed(3)
    open_stream = broken.node.open_stream

    async def open_all_but_one(peer_id, protocol, **options):
        if (peer_id, protocol) == (peers[1].id, protocol_id("test")):
            await asyncio.Future()
        return await open_stream(peer_id, protocol, **options)

    monkeypatch.setattr(broken.node, "open_stream", open_all_but_one)
    await assert_blamed(broken, peers, "sent no stream", [[0, 1]] * 3)


@pytest.mark.parametrize(
    ("size", "is_upload", "cause"),
    [(4, True, "sent NaN"), (4, False, "mean holds NaN"), (1, False, "neither 0 nor 1")],
)
async def test_a_bad_chunk_of_buffers_is_its_senders_fault(
    swarm, monkeypatch, size, is_upload, cause
):
    peers, send = await swarm.fixed(3), ChunkStream.send
    broken = peers.pop(0 if is_upload else 1)  # The second of three reduces a single element.

    async def faulty_send(channel, index, data):
        is_ours = channel.stream.is_outbound
        if current_host() is broken.host and (len(data), is_ours) == (size, is_upload):
            data = memoryview(b"\xff" * size)
        await send(channel, index, data)

    monkeypatch.setattr(ChunkStream, "send", faulty_send)
    await assert_blamed(broken, peers, cause, [[0, 1]] * 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"buffers": filled(0)}, "buffers must be a list of tensors, not a Tensor"),
        ({"buffers": [filled(0), None], "changed": []}, "buffer 1 is a NoneType"),
        ({"buffers": [torch.nn.UninitializedBuffer()], "changed": []}, "0 is not initialised"),
        ({"buffers": scalars(1, 1j)}, "buffer 1 counts as changed, but it is torch.complex64"),
        ({"buffers": [filled(1).to(torch.float8_e5m2)]}, "buffer 0 .* torch.float8_e5m2"),
        ({"buffers": [torch.ones(1).expand(3)], "changed": [0]}, "buffer 0 .* expanded"),
        ({"buffers": [filled(1).to_sparse()]}, "buffer 0 .* sparse"),
        ({"changed": 0}, "changed must be a collection"),
        ({"changed": [True]}, "changed must hold indices"),
        ({"changed": [0.0]}, "changed must hold indices"),
        ({"changed": [-1]}, "changed holds -1"),
        ({"changed": [2]}, "changed holds 2, but there are 2 buffers"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
async def test_bad_buffers_are_refused_before_anything_is_sent(swarm, arguments, cause):
    peer, _ = await swarm.fixed(2)
    sent = peer.host.bytes_sent
    with pytest.raises(UsageError, match=cause):
        await peer.averager.average([filled(0)], **{"buffers": scalars(0, 0)} | arguments)
    assert peer.host.bytes_sent == sent


async def test_the_number_of_buffers_has_a_limit(swarm):
    [peer] = await swarm.fixed(1)
    with pytest.raises(UsageError, match=f"the limit is {MAX_BUFFERS:,}"):
        await peer.averager.average([filled(0)], buffers=[filled(0)] * (MAX_BUFFERS + 1))
