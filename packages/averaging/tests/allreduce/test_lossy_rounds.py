"""Rounds carry codecs' payloads, on the simulated network."""

import asyncio
import math
from functools import partial

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from peergrad.averaging import (
    ByName,
    ByRole,
    BySize,
    CodecChoice,
    ErrorFeedback,
    Int8,
    NoContributorsError,
    TopK,
    as_codec,
)
from peergrad.averaging._channel._chunk_stream import ChunkStream
from peergrad.p2p.testing import current_host
from peergrad.utils import MismatchError, UsageError

from .lossy import DENSE_AND_SPARSE, Grid, noise, round_trip

LOSSY = ["fp16", "bf16", "int8", "int4", "topk"]


def awkward_tensors(seed):
    with torch.inference_mode():
        inference_tensor = noise(3, seed=seed)
    return [
        noise(20_001, seed=seed),
        noise(seed=seed),
        noise(0, 3),
        noise(50, 70, seed=seed).t(),
        noise(33, 7, seed=seed).half(),
        noise(1000, seed=seed).bfloat16(),
        noise(77, seed=seed).double(),
        noise(9, seed=seed).requires_grad_(),
        inference_tensor,
    ]


def same_bits(one, other):
    return torch.equal(*map(as_codec("none").encode, (one, other)))


async def average_all(peers, inputs, weights=None, **options):
    rows = zip(peers, inputs, weights or [1] * len(peers), strict=True)
    return await asyncio.gather(*(peer.average(x, weight=w, **options) for peer, x, w in rows))


@pytest.mark.parametrize("weights", [[1, 1], [8, 0, 18, 0.5]], ids=str)
@pytest.mark.parametrize(
    "codec", [*LOSSY, ["topk", "none", *LOSSY, "none", TopK(k=1)]], ids=[*LOSSY, "mixed"]
)
async def test_everyone_gets_the_same_bits_near_the_mean(swarm, codec, weights):
    peers = await swarm.fixed(len(weights), codec=codec)
    inputs, originals = ([awkward_tensors(n) for n in range(len(peers))] for _ in range(2))

    results = await average_all(peers, inputs, weights, keep_payloads=True)

    assert all(result == results[0] for result in results)
    for index, got in enumerate(inputs[0]):
        assert all(same_bits(tensors[index], got) for tensors in inputs)
        name = codec if isinstance(codec, str) else codec[index]
        used, values = as_codec(name), [each[index].detach().double() for each in originals]
        peak = max(max(each.abs().flatten().tolist(), default=0) for each in values)
        if used.is_sparse:  # It is far from the true mean by design, until feedback makes up.
            values = [round_trip(used, each[index]).double() for each in originals]
        mean = sum(w * each for w, each in zip(weights, values, strict=True)) / sum(weights)
        once = {"fp16": 2**-11, "bf16": 2**-8, "int8": 1 / 254, "int4": 1 / 14}.get(name, 0)
        allowed = (2 * once + 2 * torch.finfo(got.dtype).eps) * peak
        torch.testing.assert_close(got.detach().double(), mean, rtol=0, atol=allowed)

        assert (index in results[0].payloads) == (name != "none")
        for result in results if name != "none" else ():
            positive = [weight for weight in weights if weight] if used.is_sparse else [1]
            again = used.decode_mean(result.payloads[index], positive, got.shape, got.dtype)
            assert same_bits(again, got)


@pytest.mark.parametrize("codec", ["int8", TopK(k=16, block_size=16)], ids=str)
async def test_payloads_of_several_chunks_arrive_whole(swarm, codec):
    peers = await swarm.fixed(2, codec=codec)
    inputs = [[noise(1_000_000).sign() * value] for value in (1, 3)]
    results = await average_all(peers, inputs)
    assert all(torch.equal(x, noise(1_000_000).sign() * 2) for [x] in inputs)
    assert results[0].payloads == {}


@pytest.mark.parametrize("codec", DENSE_AND_SPARSE)
async def test_the_encoded_tensors_may_all_be_empty(swarm, codec):
    peers = await swarm.fixed(2)
    await average_all(peers, [[torch.empty(0)]] * 2, codec=codec, error_feedback=ErrorFeedback())
    inputs = [[torch.empty(0, 2), torch.tensor(value)] for value in (1.0, 2.0)]
    await average_all(peers, inputs, codec=[codec, "none"])
    assert [tensors[1].item() for tensors in inputs] == [1.5, 1.5]


@pytest.mark.parametrize("codec", DENSE_AND_SPARSE)
async def test_with_no_weight_at_all_everyone_is_told(swarm, codec):
    for call in [peer.average([noise(9)], weight=0) for peer in await swarm.fixed(2, codec=codec)]:
        with pytest.raises(NoContributorsError):
            await call


@pytest.mark.parametrize("codec", DENSE_AND_SPARSE)
async def test_an_outlier_is_clipped_with_its_error_and_buffers_stay_exact(swarm, codec):
    peers, pattern = await swarm.fixed(3, codec=codec, clip=2), noise(100)
    feedbacks = [ErrorFeedback() for _ in peers]

    async def average(sizes):
        inputs = [pattern * size for size in sizes]
        buffers = [[noise(300) * n, torch.tensor(n)] for n in range(3)]
        [result, *_] = await asyncio.gather(
            *(
                peer.average([x], buffers=ours, error_feedback=feedback, keep_payloads=True)
                for peer, x, ours, feedback in zip(peers, inputs, buffers, feedbacks, strict=True)
            )
        )
        assert all(same_bits(x, inputs[0]) for x in inputs)
        torch.testing.assert_close(buffers[0], [noise(300), torch.tensor(2)])
        return result, inputs[0]

    result, mean = await average([1, 1, 1e6])
    assert result.clipped == {peers[2].id: pytest.approx(2e-6)}
    torch.testing.assert_close(mean, round_trip(codec, pattern) * 4 / 3)
    if codec == "topk":
        scales = [result.clipped.get(peer.id, 1) for peer in peers]
        again = TopK().decode_mean(result.payloads[0], [1] * 3, [100], mean.dtype, scales=scales)
        assert same_bits(again, mean)
    assert (await average([1, 1, 1]))[0].clipped == {}


@pytest.mark.parametrize("name", LOSSY)
async def test_only_the_payloads_travel(swarm, name):
    peers = await swarm.fixed(4, codec=name)
    codec, sent = as_codec(name), peers[0].host.bytes_sent
    results = await average_all(peers, [[noise(2**17)] for _ in peers])
    expected = codec.payload_bytes([2**17], torch.float32) * (3 if codec.is_sparse else 2 * 3 / 4)
    assert {(each.bytes_sent, each.bytes_received) for each in results} == {(expected, expected)}
    assert peers[0].host.bytes_sent - sent < expected + 8000


async def test_a_choice_goes_by_size_role_and_name(swarm):
    choice = ByRole({"update": ByName({"head": "bf16"}, default=BySize(100, large="int4"))})
    [peer] = await swarm.of(1, min_peers=1, codec=choice)
    tensors = [noise(100), noise(100), noise(99), noise(100)]
    await peer.average(tensors, names=["head", "a", "b", "c"], roles=["update"] * 3 + ["other"])
    for tensor, codec in zip(tensors, ["bf16", "int4", "none", "none"], strict=True):
        assert torch.equal(tensor, round_trip(codec, noise(len(tensor))))


async def test_a_group_formed_ahead_takes_the_codec_of_its_call(swarm):
    peers, inputs = await swarm.fixed(2), [noise(300), noise(300)]
    groups = await asyncio.gather(
        *(peer.averager.form_group([noise(300)], codec="int4") for peer in peers)
    )
    rows = zip(peers, inputs, groups, strict=True)
    await asyncio.gather(*(p.average([x], codec="int4", group=g, retry=False) for p, x, g in rows))
    torch.testing.assert_close(inputs, [round_trip("int4", noise(300))] * 2)


def grid_with(**class_attributes):
    return type("Grid", (Grid,), class_attributes)()


@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        ("int8", "int4", "codec is 'int4', not 'int8'"),
        ("int8", Int8(block_size=64), r"Int8\(block_size=64\).*, not 'int8'"),
        (["int8", "none"], ["none", "int8"], "in the order"),
        (Grid(0.5), Grid(0.25), r"Grid\(step=0.25\).*, not .*Grid\(step=0.5\)"),
        (Grid(), grid_with(block_size=6), "6 values.*, not .*5 values"),
        (Grid(), grid_with(is_sparse=True), "sparse.*, not .*dense"),
    ],
    ids=["name", "setting", "order", "private setting", "class's block_size", "class's is_sparse"],
)
async def test_a_peer_with_another_codec_is_told_and_the_rest_go_on(swarm, usual, odd, cause):
    *peers, other = await swarm.fixed(3, codec=usual)
    its_call = other.average([noise(9), noise(9)], codec=odd)
    results = await average_all(peers, [[noise(9), noise(9)] for _ in peers])
    with pytest.raises(MismatchError, match=cause):
        await its_call
    assert list(results[0].excluded) == [other.id]


@pytest.mark.parametrize(
    ("codec", "poisons_uploads"),
    [("int8", True), ("int8", False), ("fp16", True), ("fp16", False), ("topk", False)],
)
async def test_a_member_whose_records_are_not_finite_is_left_out(
    swarm, monkeypatch, codec, poisons_uploads
):
    *peers, broken = await swarm.fixed(3, codec=codec)
    send = ChunkStream.send

    async def faulty_send(channel, index, data):
        is_upload = channel.stream.is_outbound
        if current_host() is broken.host and is_upload == poisons_uploads:
            data = memoryview(b"\xff" * len(data))
        await send(channel, index, data)

    monkeypatch.setattr(ChunkStream, "send", faulty_send)
    its_call, inputs = broken.average([noise(2000, seed=1)]), [[noise(2000)], [noise(2000)]]
    results = await average_all(peers, inputs)
    its_call.cancel()
    assert list(results[0].excluded) == [broken.id]
    assert "NaN or infinity" in results[0].excluded[broken.id]
    torch.testing.assert_close(inputs, [[round_trip(codec, noise(2000))]] * 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"codec": ["int8", "int8"]}, "2 codecs for 1 tensors"),
        ({"codec": ["zip"]}, "unknown codec"),
        ({"names": ["a", "b"]}, "2 names for 1 tensors"),
        ({"roles": "a"}, "roles must be a list"),
        ({"error_feedback": True}, "must be an ErrorFeedback"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
async def test_bad_options_are_the_callers_fault(swarm, options, cause):
    peer, _ = await swarm.fixed(2)
    with pytest.raises(UsageError, match=cause):
        await peer.average([noise(9)], **options)


@pytest.mark.parametrize(("is_sparse", "expected"), [(False, [1, -1]), (True, [0.875, -1.125])])
async def test_a_users_codec_is_encoded_again_only_if_dense(swarm, is_sparse, expected):
    peers = await swarm.fixed(2, codec=grid_with(is_sparse=is_sparse))
    inputs = [[torch.tensor(values).repeat(11)] for values in ([0.4, 0.1], [1.1, -1.6])]
    await average_all(peers, inputs, [1, 3])
    assert [x.tolist() for [x] in inputs] == [expected * 11] * 2


def fail(*_):
    raise KeyError("a bug")


class NoChoice(CodecChoice):
    def codec_for(self, tensor):
        return "int8"


@pytest.mark.parametrize(
    ("codec", "cause"),
    [
        (grid_with(encode_blocks=fail), r"Grid\(.*\).encode_blocks failed: KeyError\('a bug'\)"),
        (grid_with(decode_blocks=fail), "decode_blocks failed: KeyError"),
        (grid_with(encode_blocks=lambda _, x: x), r"uint8 \[2, 5\], not torch.float32 \[2, 5\]"),
        (grid_with(decode_blocks=lambda *_: torch.ones(10)), r"float32 \[2, 5\], not .* \[10\]"),
        (grid_with(decode_blocks=lambda *_: None), "must return a tensor, not None"),
        (grid_with(block_bytes=lambda *_: 0.5), "block_bytes failed: .* an integer"),
        (grid_with(block_size=0), "block_size must be"),
        (Grid(math.inf), "turned finite values into NaN"),
        (NoChoice(), "codec_for failed: it must return a Codec, not 'int8'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
async def test_a_broken_codec_is_named_before_anything_is_sent(swarm, codec, cause):
    peer, _ = await swarm.fixed(2)
    tensor, sent = noise(10), peer.host.bytes_sent
    with pytest.raises(UsageError, match=cause):
        await peer.average([tensor], codec=codec)
    assert peer.host.bytes_sent == sent
    assert torch.equal(tensor, noise(10))


@pytest.mark.parametrize("is_sparse", [False, True])
async def test_a_codec_that_fails_in_the_all_reduce_ends_only_its_own_call(swarm, is_sparse):
    *peers, unlucky = await swarm.fixed(3)
    tensor = noise(100)
    # With no weight it has nothing to encode, so it first runs its codec on what others send.
    failing = grid_with(is_sparse=is_sparse, decode_blocks=fail)
    its_call = unlucky.average([tensor], codec=failing, weight=0)
    sound = grid_with(is_sparse=is_sparse)
    results = await average_all(peers, [[noise(100)] for _ in peers], codec=sound)
    with pytest.raises(UsageError, match="decode_blocks failed") as caught:
        await its_call
    assert isinstance(caught.value.__cause__, KeyError)
    assert torch.equal(tensor, noise(100))
    assert (results[0].attempts, list(results[0].weights)) == (2, [peer.id for peer in peers])


async def test_a_codec_that_fails_after_the_commit_leaves_every_tensor_as_it_was(swarm):
    unlucky, other = await swarm.fixed(2)
    failing = grid_with(is_sparse=True, decode_blocks=fail, are_finite=lambda *_: True)
    tensors, feedback = [noise(10) for _ in range(3)], ErrorFeedback(skip=[2])
    its_call = unlucky.average(tensors, codec=["none", "int8", failing], error_feedback=feedback)
    result = await other.average(
        [torch.ones(10) for _ in range(3)], codec=["none", "int8", grid_with(is_sparse=True)]
    )
    with pytest.raises(UsageError, match="decode_blocks failed"):
        await its_call
    assert all(torch.equal(tensor, noise(10)) for tensor in tensors)
    assert (feedback.errors, unlucky.averager.round_in_doubt) == ({}, result.id)


@pytest.mark.parametrize("codec", DENSE_AND_SPARSE)
async def test_later_rounds_leave_kept_payloads_alone(swarm, codec):
    peers = await swarm.fixed(2, codec=codec)
    await average_all(peers, [[noise(5000)] for _ in peers])
    inputs = [[noise(5000, seed=seed)] for seed in (1, 2)]
    result, _ = await average_all(peers, inputs, keep_payloads=True)
    before = [payload.clone() for payload in result.payloads[0]]
    for seed in 3, 4:
        await average_all(peers, [[noise(5000, seed=seed)] for _ in peers])
    assert all(map(torch.equal, result.payloads[0], before))


@pytest.mark.parametrize("has_feedback", [False, True])
@pytest.mark.parametrize("codec", ["fp16", *DENSE_AND_SPARSE])
async def test_a_peer_that_cannot_encode_its_values_still_gets_the_mean(swarm, codec, has_feedback):
    sound, broken = await swarm.fixed(2, codec=codec)
    feedback = ErrorFeedback() if has_feedback else None
    for poison in 0, math.nan, -math.inf:
        good, bad = [noise(300), noise(700)], [noise(300), noise(700)]
        bad[1][-1] += poison
        result, _ = await asyncio.gather(
            sound.average(good), broken.average(bad, error_feedback=feedback)
        )
        reasons = {broken.id: "its tensor 1 holds NaN or infinity"} if poison else {}
        assert result.excluded == reasons
        assert all(map(same_bits, good, bad))


@pytest.mark.parametrize("codec", ["fp16", "bf16", "int8", "int4"])
async def test_a_mean_at_the_end_of_the_range_blames_nobody(swarm, codec):
    peers, largest = await swarm.fixed(3, codec=codec), torch.finfo(torch.float32).max
    inputs = [[torch.full((1024,), largest)] for _ in peers]
    results = await average_all(peers, inputs, [1, 7, 0.3])
    assert (results[0].attempts, results[0].excluded) == (1, {})
    torch.testing.assert_close(inputs[0][0], torch.full((1024,), largest), rtol=2**-7, atol=0)


async def test_a_tensor_that_wraps_others_is_written_with_the_rest(swarm):
    peers = await swarm.fixed(2, codec="fp16")
    inputs = [
        [torch.full((256,), x), TwoTensor(torch.full((256,), x), torch.full((256,), x))]
        for x in (1.0, 3.0)
    ]
    await average_all(peers, inputs)
    for plain, wrapper in inputs:
        assert plain.eq(2).all()
        assert wrapper.a.eq(2).all()


@pytest.mark.parametrize("codec", ["none", "int8"])
async def test_a_round_leaves_the_tensors_resizable(swarm, codec):
    inputs = [[noise(10), noise(2**20)] for _ in range(2)]
    await average_all(await swarm.fixed(2, codec=codec), inputs)
    assert all(tensor.untyped_storage().resizable() for tensor in inputs[0])


async def test_a_peer_that_is_clipped_by_a_huge_factor_keeps_its_precision(swarm):
    inputs = [[torch.full((256,), 1e38)], [torch.full((256,), 1e-4)]]
    await average_all(await swarm.fixed(2, codec="int8", clip=1), inputs)
    torch.testing.assert_close(inputs[0][0], torch.full((256,), 1e-4), rtol=1 / 127, atol=0)


@pytest.mark.parametrize("codec", DENSE_AND_SPARSE)
async def test_members_agree_though_only_one_flushes_subnormal_numbers(swarm, codec):
    async def flushing(function):
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush subnormal numbers")
        try:
            return function()
        finally:
            torch.set_flush_denormal(False)

    one, other = await swarm.of(2, codec=codec)
    object.__setattr__(one.host.runtime, "offload", flushing)
    x, y = torch.zeros(4096), torch.linspace(1e-39, 1e-38, 4096)
    payload = as_codec(codec).encode(y)
    decode = partial(as_codec(codec).decode, payload, y.shape, y.dtype)
    assert (await flushing(decode)).equal(decode())
    await asyncio.gather(one.average([x]), other.average([y]))
    assert x.equal(y)
    assert x.any()
