"""Error feedback carries what a codec drops into later rounds."""

import asyncio
import math

import pytest
import torch

from peergrad.averaging import (
    ErrorFeedback,
    RoundFailedError,
    TopK,
)
from peergrad.averaging._codecs._scaled import BoundScaledCodec
from peergrad.utils import UsageError

from .lossy import DENSE_AND_SPARSE, Grid, noise, round_trip


async def test_what_is_sent_and_what_is_carried_add_up_to_the_values(swarm):
    peers, feedbacks = await swarm.fixed(2, codec=TopK(k=8)), [ErrorFeedback(), ErrorFeedback()]
    given, applied = torch.zeros(500), torch.zeros(500)
    for step, weights in enumerate([(1, 1), (3, 0.5), (0, 2), (5, 1), (2, 4)]):
        inputs = [noise(500, seed=2 * step + n) for n in range(2)]
        given += sum(weight * x for weight, x in zip(weights, inputs, strict=True))
        rows = zip(peers, inputs, weights, feedbacks, strict=True)
        await asyncio.gather(*(p.average([x], weight=w, error_feedback=f) for p, x, w, f in rows))
        applied += sum(weights) * inputs[0]
    carried = sum(w * each.errors[0] for w, each in zip(weights, feedbacks, strict=True))
    assert carried.norm() > given.norm() / 2
    torch.testing.assert_close(applied + carried, given, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
async def test_errors_decay_and_can_be_skipped_or_cleared(swarm, dtype):
    [peer] = await swarm.of(1, min_peers=1, codec=[Grid(1), Grid(1), "none"])
    feedback, sent = ErrorFeedback(decay=0.75, skip=[1]), []
    for _ in range(3):
        tensors = [torch.tensor(0.375, dtype=dtype) for _ in range(3)]
        await peer.average(tensors, error_feedback=feedback)
        sent.append([tensor.item() for tensor in tensors])
    assert sent == [[0, 0, 0.375], [1, 0, 0.375], [0, 0, 0.375]]
    assert feedback.errors == {0: 0.375 + 0.75 * (0.375 + 0.75 * 0.375 - 1)}

    others = [torch.ones(2) for _ in range(3)]
    with pytest.raises(UsageError, match="tensor 0 is not the one"):
        await peer.average(others, error_feedback=feedback)
    feedback.clear()
    await peer.average(others, error_feedback=feedback)


async def test_an_error_keeps_its_weight_through_a_round_with_no_codec(swarm):
    [peer], feedback = await swarm.of(1, min_peers=1), ErrorFeedback()
    for codec, weight, value in (Grid(1), 8, 0.25), ("none", 100, 0.0), (Grid(1), 1, 0.0):
        tensor = torch.tensor(value)
        await peer.average([tensor], codec=codec, weight=weight, error_feedback=feedback)
    assert tensor == 2


async def test_errors_of_the_largest_values_stay_finite(swarm):
    [peer], feedback = await swarm.of(1, min_peers=1, codec=TopK(k=1)), ErrorFeedback()
    for weight in 1e300, 1, 1e-300:
        tensor = torch.full((4,), torch.finfo(torch.float32).max)
        await peer.average([tensor], weight=weight, error_feedback=feedback)
        assert tensor.isfinite().all()
        assert feedback.errors[0].isfinite().all()


async def test_feedback_may_go_in_and_out_of_inference_mode(swarm):
    [peer], feedback, sent = await swarm.of(1, min_peers=1, codec=Grid(1)), ErrorFeedback(), []
    for is_inference in True, False, True, False:
        with torch.inference_mode(is_inference):
            tensor = torch.tensor([0.4], requires_grad=not is_inference)
            await peer.average([tensor], error_feedback=feedback)
        sent.append(tensor.item())
    assert sent == [0, 1, 0, 1]


@pytest.mark.parametrize("codec", DENSE_AND_SPARSE)
@pytest.mark.parametrize("ending", ["aborted", "cancelled", "NaN", "NaN in a buffer", "no weight"])
async def test_feedback_stays_as_it_was_unless_our_values_count(swarm, codec, ending):
    us, other = await swarm.fixed(2, {"delay": 0.1}, codec=codec)
    feedback = ErrorFeedback()
    await asyncio.gather(
        us.average([noise(999)], error_feedback=feedback), other.average([noise(999)])
    )
    before, tensor, buffer = feedback.errors[0].clone(), noise(999, seed=1), torch.ones(1)
    if "NaN" in ending:
        (buffer if "buffer" in ending else tensor)[0] = math.nan
    options = {"weight": int(ending != "no weight"), "retry": False, "error_feedback": feedback}
    ours = us.average([tensor], buffers=[buffer], changed=[], **options)
    theirs = other.average([noise(999)], buffers=[torch.ones(1)], retry=False)

    if ending in ("aborted", "cancelled"):
        while not (us.averager.in_round and other.averager.in_round):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        stopped, failed = (theirs, ours) if ending == "aborted" else (ours, theirs)
        stopped.cancel()
        with pytest.raises(RoundFailedError):
            await failed
    else:
        assert not (await ours).weights.get(us.id)
        await theirs
    assert torch.equal(feedback.errors[0], before)


async def test_a_retry_encodes_nothing_again_and_carries_the_error_once(swarm, monkeypatch):
    us, other, lost = await swarm.fixed(3, {"bandwidth": 1e4}, codec="int4")
    feedback, encoded, encode = ErrorFeedback(), [], BoundScaledCodec.encode
    monkeypatch.setattr(
        BoundScaledCodec,
        "encode",
        lambda *args, **named: encoded.append(1) or encode(*args, **named),
    )
    ours = us.average([noise(50_000)], error_feedback=feedback)
    theirs = [peer.average([noise(50_000)]) for peer in (other, lost)]
    await asyncio.sleep(1)
    theirs[1].cancel()
    assert ((await ours).attempts, len(encoded)) == (2, 3)
    await theirs[0]
    assert torch.equal(feedback.errors[0], noise(50_000) - round_trip("int4", noise(50_000)))
