"""A bare averager whose tensors are on an accelerator, beside one whose tensors are not."""

import asyncio

import pytest
import torch

from peergrad.averaging import (
    Averager,
    ErrorFeedback,
    ExactNorm,
    Int8,
    as_codec,
    copy_across,
    copy_to_host,
    move,
)
from peergrad.averaging._tensors import _bus
from peergrad.dht import DHT
from tools.devices import BusMeter

pytestmark = pytest.mark.devices

CODECS = "none", "fp16", "bf16", "int8", "int4", "int2", "topk"


def tensors_of(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    matrix, vector = (torch.randn(each, generator=generator) for each in [(300, 700), (5,)])
    return [matrix.to(device).t(), vector.to(device, torch.bfloat16), matrix[0].to(device) * 2]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


async def average_beside_the_cpu(swarm, device, **options):
    peers, ours, theirs = await swarm.fixed(2, **options), tensors_of(0, device), tensors_of(1)
    feedbacks = ErrorFeedback(), ErrorFeedback()
    for _ in range(2):
        pairs = zip(peers, [ours, theirs], feedbacks, strict=True)
        await asyncio.gather(*(p.average(each, error_feedback=f) for p, each, f in pairs))
        assert_same(ours, theirs)
    assert all(each.device == device for each in feedbacks[0].errors.values())
    assert not torch.equal(theirs[0], tensors_of(1)[0])


@pytest.mark.parametrize("codec", CODECS)
async def test_both_end_with_the_same_bytes(swarm, device, codec):
    await average_beside_the_cpu(swarm, device, codec=codec, clip=1.0)


@pytest.mark.parametrize("codec", CODECS)
async def test_nothing_needs_float64(swarm, device, standin, codec, caplog):
    with standin.having(has_float64=False):
        await average_beside_the_cpu(swarm, device, codec=codec, clip=1.0)
    assert not caplog.records


async def test_the_cpu_takes_over_from_a_device_that_rounds_in_another_way(
    swarm, device, standin, caplog
):
    with standin.having(divides_exactly=False):
        await average_beside_the_cpu(swarm, device, codec="int8")
        payload = Int8().encode(values := torch.randn(1000))
        decoded = Int8().decode(payload.to(device), values.shape, values.dtype)
        assert decoded.device == device
        assert_same(decoded, Int8().decode(payload, values.shape, values.dtype))
    [warning] = caplog.messages
    assert "rounds in another way" in warning


async def test_the_cpu_runs_a_users_codec_that_knows_no_device(swarm, device, caplog):
    class Numpy(Int8):
        def encode_blocks(self, blocks):
            return super().encode_blocks(torch.from_numpy(blocks.numpy()))

    await average_beside_the_cpu(swarm, device, codec=Numpy())
    [warning] = caplog.messages
    assert "it fails there" in warning


@pytest.mark.parametrize("codec", ["none", "int4", "topk"])
async def test_values_that_are_not_finite_are_left_out(swarm, device, codec):
    peers, ours, theirs = await swarm.fixed(2, codec=codec), tensors_of(0, device), tensors_of(1)
    ours[2][7:8].fill_(torch.nan)
    result, _ = await asyncio.gather(peers[0].average(ours), peers[1].average(theirs))
    assert result.excluded == {peers[0].id: "its tensor 2 holds NaN or infinity"}
    assert_same(ours, theirs)


async def test_only_payloads_cross_the_bus(swarm, device):
    peers, ours = await swarm.fixed(2, codec="int4"), torch.randn(2**20).to(device)
    for _ in range(2):  # The first round tries the codec out.
        with BusMeter() as meter:
            await asyncio.gather(peers[0].average([ours]), peers[1].average([torch.ones(2**20)]))
    payload = as_codec("int4").payload_bytes(ours.shape, ours.dtype)
    assert payload == meter.to_device <= meter.to_host < payload + 100


async def test_values_cross_while_the_network_is_sending(swarm, device):
    peers = await swarm.fixed(2, link={"bandwidth": 1e6})
    ours, crossed = torch.randn(2**21).to(device), []
    with BusMeter() as meter:
        calls = asyncio.gather(peers[0].average([ours]), peers[1].average([torch.ones(2**21)]))
        while not calls.done():
            await asyncio.wait([calls], timeout=0.5)
            crossed.append(meter.to_host / ours.nbytes)
    assert crossed[0] < 0.5 < 1 <= crossed[-1] < 1.01


async def test_running_out_of_memory_leaves_all_the_tensors_or_none(swarm, device, standin):
    peers, outcomes = await swarm.fixed(2, codec="int8"), set()
    for room in range(0, 6_000_000, 500_000):
        ours, theirs = tensors_of(0, device)[::-1], tensors_of(1)[::-1]
        standin.Memory.limit = standin.Memory.used + room
        calls = peers[0].average(ours, weight=0), peers[1].average(theirs, timeout=30)
        result, _ = await asyncio.gather(*calls, return_exceptions=True)
        standin.Memory.limit, has_failed = None, isinstance(result, torch.OutOfMemoryError)
        assert_same(ours, tensors_of(0)[::-1] if has_failed else theirs)
        outcomes.add(has_failed)
    assert outcomes == {False, True}


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_other_threads_keep_in_order_with_the_callers_stream(device, codec):
    with DHT() as first, DHT(first.addresses) as second:
        pair = [Averager(each, "test", codec=codec) for each in (first, second)]
        for mean in 2, 4:  # The first round loads kernels, which waits for a real device.
            ours, theirs = torch.ones(2**20, device=device), torch.ones(2**20)
            buffers = torch.zeros(3, device=device), torch.zeros(3)
            if device.type != "standin":  # These keep a real device busy for a while.
                busy = torch.ones(4096, 4096, device=device)
                for _ in range(100):
                    busy @ busy
            future = pair[0].submit([ours.mul_(2 * mean - 1)], buffers=[buffers[0].add_(6)])
            pair[1].average([theirs], buffers=[buffers[1]])
            future.result()
            assert torch.accelerator.current_stream().query()
            assert_same([ours, theirs], [torch.full((2**20,), float(mean))] * 2)
            assert_same(buffers, [torch.full((3,), 3.0)] * 2)


def test_copies_of_any_size_go_through_a_little_pinned_memory(device, standin, monkeypatch):
    monkeypatch.setattr(_bus, "SLOT_BYTES", 1024)
    sources = [torch.randn(size) for size in (3000, 1, 0, 255, 700)]
    sources += [torch.randn(40, 30).t(), torch.arange(9) > 4, torch.tensor(1j)]
    with BusMeter() as meter:
        there = [move(each, device) for each in sources]
        assert_same(copy_to_host(there), sources)
        copy_across([(narrow := torch.empty(40, 30, dtype=torch.bfloat16).t(), there[5])])
    assert_same(narrow, sources[5].bfloat16())
    assert meter.blocking == 0
    assert standin.Memory.pinned == 2 * _bus.SLOTS * 1024


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_norm_has_the_same_bits_as_on_the_cpu(device, scale):
    tensors, norms = [torch.randn(size) * scale for size in (2**21 + 5, 0, 77)], []
    for place in "cpu", device:
        norm = ExactNorm()
        for each in tensors:
            norm.add(each.to(place))
        norms.append(norm.read())
    assert norms[0] == norms[1] == pytest.approx(torch.cat(tensors).double().norm(), rel=2**-22)
