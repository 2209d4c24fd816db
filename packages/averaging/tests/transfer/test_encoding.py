"""A state's tensors may travel in a codec that both sides have chosen."""

import math

import pytest
import torch

from peergrad.averaging import (
    ByName,
    ByRole,
    Int8,
    Lossless,
    NoStateError,
    SharedState,
    as_codec,
)
from peergrad.averaging._codecs._scaled import BoundScaledCodec
from peergrad.averaging._transfer._manifest import (
    hash_of,
)
from peergrad.averaging._transfer._server import HashedState
from peergrad.utils import (
    deserialize,
    serialize,
)

from .donors import (
    MB,
    Joiner,
    answering,
    assert_same,
    given_by,
    noise,
    outline_of,
    shared,
)


def round_trip(name, tensor):
    codec = as_codec(name)
    return codec.decode(codec.encode(tensor), tensor.shape, tensor.dtype)


async def test_a_codec_takes_the_finite_floats_that_it_makes_smaller(sim):
    lossy = [noise(4 * MB).reshape(100, -1).T, noise(4000).bfloat16(), noise(4000).double()]
    exact = [torch.arange(999), noise(4000).fill_(-math.inf), noise(40), torch.empty(0)]
    offer = SharedState(state=[[each.requires_grad_() for each in lossy], exact, "text"])
    joiner = await Joiner.start(sim, "int4")
    donors = [await joiner.add(offer, bandwidth=MB // 10, codec="int4") for _ in range(2)]

    got = await joiner.download(donors)

    decoded = [round_trip("int4", each) for each in lossy]
    assert_same(got, SharedState(state=[decoded, exact, "text"]))
    payloads = [as_codec("int4").encode(each) for each in lossy]
    assert sum(got.donors.values()) == sum(each.nbytes for each in payloads + exact)
    assert all(given_by(donor, got) for donor in donors)


async def test_a_choice_goes_by_path_and_top_key_and_plain_tensors_are_reused(sim):
    choice = ByRole({"optimizer": ByName({"optimizer.7.0.mean": "int8"}, default="bf16")})
    weights, mean, square = (noise(400_000, seed) for seed in range(3))
    offer = SharedState(state={"model": weights, "optimizer": {7: [{"mean": mean}, square]}})
    joiner = await Joiner.start(sim, choice)
    donor = await joiner.add(offer, codec=choice)

    got = await joiner.download([donor], reuse=[weights, mean, square])

    optimizer = {7: [{"mean": round_trip("int8", mean)}, round_trip("bf16", square)]}
    assert_same(got, SharedState(state={"model": weights, "optimizer": optimizer}))
    assert given_by(donor, got) == 391 * (260 + 516)


async def test_a_state_is_encoded_once_and_limits_apply_to_it_decoded(sim, allocated, monkeypatch):
    encoded, encode, seen = [], BoundScaledCodec.encode, []
    monkeypatch.setattr(
        BoundScaledCodec, "encode", lambda *given: encoded.append(1) or encode(*given)
    )
    joiner = await Joiner.start(sim, "int8")
    donor = await joiner.add(shared(MB), codec="int8")
    with pytest.raises(NoStateError, match="1,000,000 bytes, and the limit is 999,999"):
        await joiner.download([donor], max_bytes=MB - 1)
    assert not allocated
    await joiner.download([donor], max_bytes=MB, on_outline=lambda state, _: seen.append(state))
    assert [(s["weights"].dtype, s["weights"].nbytes) for s in seen] == [(torch.float32, MB)]
    assert len(encoded) == 1


@pytest.mark.parametrize("ours", ["none", "int4"])
async def test_a_donor_with_another_codec_is_dropped_and_a_plain_one_never(sim, allocated, ours):
    joiner = await Joiner.start(sim, ours)
    lossy, plain = await joiner.add(shared(version=1), codec="int8"), await joiner.add(shared())
    cause = f"'weights' with the codec 'int8', and here .* '{ours}'; give both .* same `codec`"
    with pytest.raises(NoStateError, match=cause):
        await joiner.download([lossy])
    assert not allocated
    assert_same(await joiner.download([lossy, plain]), plain.offer)


@pytest.mark.parametrize(
    ("dtype", "size", "signatures", "cause"),
    [
        ("float32", 999, {1: "int8"}, "tensor 1 of 1"),
        ("float32", 999, {-1: "int8"}, "tensor -1 of 1"),
        ("int32", 999, {0: "int8"}, "takes 'none'"),
        ("float32", 1, {0: "int8"}, "takes 'none'"),
        ("float32", 2**33, {0: "int8"}, "bytes of hashes"),
        ("float32", 2**50, {0: "int8"}, "the limit is"),
    ],
)
async def test_a_wrong_encoding_is_refused_before_it_takes_memory(
    sim, allocated, dtype, size, signatures, cause
):
    joiner = await Joiner.start(sim, "int8")
    answer = serialize((0, outline_of(dtype, (size,)), bytes(16), signatures))
    with pytest.raises(NoStateError, match=cause):
        await joiner.download([await joiner.add(None, handler=answering(answer))])
    assert not allocated


class Fragile(Int8):
    def are_finite(self, records, dtype):
        if records.min() == 255:
            raise IndexError("it did not expect these bytes")
        return True


@pytest.mark.parametrize(
    ("codec", "cause"), [(Int8(), "stands for NaN or infinity"), (Fragile(), "did not expect")]
)
async def test_a_payload_that_cannot_be_decoded_drops_only_its_donors(sim, codec, cause):
    joiner, payload = await Joiner.start(sim, codec), b"\xff" * 260
    _, outline, _, signatures = deserialize(HashedState.of(shared(1024), codec).answer)
    handler = answering(serialize((1, outline, hash_of(payload), signatures)), then=payload)
    broken = [await joiner.add(None, handler=handler) for _ in range(5)]
    sound = await joiner.add(shared(1024), codec=codec)
    with pytest.raises(NoStateError, match=cause):
        await joiner.download(broken)
    got = await joiner.download([*broken[:2], sound, *broken[2:]])
    assert torch.equal(got.state["weights"], round_trip("int8", noise(1024)))


def test_a_plain_manifest_says_nothing_of_codecs():
    fields = deserialize(HashedState.of(shared(1024), Lossless()).answer)
    assert list(map(type, fields)) == [int, bytes, bytes]
