"""The codecs and the choices among them, with no network."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from peergrad.averaging import (
    ByName,
    ByRole,
    BySize,
    Codec,
    ErrorFeedback,
    Int2,
    Int4,
    Int8,
    Lossless,
    TensorInfo,
    TopK,
    as_codec,
)
from peergrad.averaging._tensors._device import CPU_PIECE_VALUES
from peergrad.utils import ProtocolError, UsageError

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LOSSY = ["fp16", "bf16", "int8", "int4", "int2", "topk"]
ALL = ["none", *LOSSY]
# docs/internals/codecs.md allows these parts of a value, and of its block's largest, as error.
BOUNDS = {
    "Float16": (2**-11, 2**-40),
    "BFloat16": (2**-8, 2**-250),
    "Int8": (0, 1 / 254),
    "Int4": (0, 1 / 14),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def smallest(dtype):
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def round_trip(codec, tensor):
    return codec.decode(codec.encode(tensor), tensor.shape, tensor.dtype)


def assert_within_bound(codec, tensor):
    decoded = round_trip(codec, tensor)
    assert (decoded.shape, decoded.dtype) == (tensor.shape, tensor.dtype)
    if isinstance(codec, Lossless):
        assert torch.equal(decoded, tensor)
        return
    values, got = (
        torch.nn.functional.pad(flat, (0, -len(flat) % codec.block_size)).view(-1, codec.block_size)
        for flat in (tensor.detach().double().flatten(), decoded.double().flatten())
    )
    # In units of each block's largest magnitude, so that the test's own sums stay in range.
    peaks = values.abs().amax(1, keepdim=True)
    assert not got[peaks[:, 0] == 0].any()
    peaks[peaks == 0] = 1
    values, errors = values / peaks, ((got - values) / peaks).abs()
    floor = torch.full_like(peaks, max(smallest(tensor.dtype), 1e-315)) / peaks
    rounding = 4 * torch.finfo(tensor.dtype).eps * values.abs() + floor
    if isinstance(codec, TopK | Int2):
        spread = codec.k + codec.block_size / codec.k if codec.is_sparse else codec.block_size
        share = 1 - 1 / spread
        assert (errors.norm(dim=1) <= share**0.5 * values.norm(dim=1) + rounding.norm(dim=1)).all()
    else:
        of_value, of_peak = BOUNDS[type(codec).__name__]
        assert (errors <= of_value * values.abs() + of_peak + rounding).all()


def awkward_tensors(dtype):
    limits, normal = torch.finfo(dtype), noise(30, 50).to(dtype)
    with torch.inference_mode():
        inference_tensor = normal.clone()
    return [
        torch.empty(0, 3, dtype=dtype),
        torch.tensor(-1.7, dtype=dtype),
        torch.zeros(300, dtype=dtype),
        torch.full((300,), 0.3, dtype=dtype),
        torch.full((5000,), limits.max, dtype=dtype),
        (normal.double().tanh() * limits.max).to(dtype),
        torch.tensor([limits.min, smallest(dtype), 1, limits.max], dtype=dtype),
        torch.full((3,), smallest(dtype), dtype=dtype),
        (normal.double() * limits.tiny / 4).to(dtype),
        normal.t(),
        normal.flatten()[:1024:2],
        normal[1:2, 2],
        normal[0].expand(7, 50),
        normal.clone().requires_grad_(),
        inference_tensor,
    ]


@st.composite
def tensors(draw):
    """Any finite bits, or noise of any size, with a wide or a narrow spread."""
    dtype = draw(st.sampled_from(DTYPES))
    if draw(st.booleans()):
        data = draw(st.binary(min_size=8, max_size=256))
        bits = torch.frombuffer(bytearray(data[: len(data) // 8 * 8]), dtype=dtype)
        return bits.nan_to_num()
    size, seed = draw(st.integers(1, 600)), draw(st.integers(0, 100))
    exponents = int(math.log2(smallest(dtype))), int(math.log2(torch.finfo(dtype).max)) - 1
    values = noise(size, seed=seed).double() ** draw(st.sampled_from([1, 3, 15]))
    return (values * 2.0 ** draw(st.integers(*exponents))).to(dtype).nan_to_num()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ALL)
def test_awkward_tensors_come_back_within_the_bound_and_are_only_read(name, dtype):
    for tensor, before in zip(awkward_tensors(dtype), awkward_tensors(dtype), strict=True):
        assert_within_bound(as_codec(name), tensor)
        assert torch.equal(tensor, before)


@pytest.mark.parametrize(
    "codec",
    [*map(as_codec, LOSSY), Int8(block_size=3), Int4(block_size=2), TopK(k=3, block_size=8)],
    ids=repr,
)
@settings(max_examples=100)
@given(tensors())
def test_the_stated_bound_holds(codec, tensor):
    assert_within_bound(codec, tensor)


@pytest.mark.parametrize("name", ALL)
def test_a_tensor_of_several_slabs_is_encoded_like_its_parts(name):
    codec, tensor = as_codec(name), noise(CPU_PIECE_VALUES + 5000)
    parts = tensor.split([4096, len(tensor) - 4096])
    assert torch.equal(codec.encode(tensor), torch.cat(list(map(codec.encode, parts))))
    assert_within_bound(codec, tensor)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_half_codec_loses_nothing_of_its_own_dtype(name, dtype):
    tensor = (noise(1000) ** 5).to(dtype)
    assert torch.equal(round_trip(as_codec(name), tensor), tensor)


def test_int2_fits_two_magnitudes_to_each_block():
    tensor = torch.tensor([[0.5, -8, 1.5, 1, -1, 6, -1, 7], [0, 0, 0, 0, 0, -5, 0, 0]])
    decoded = round_trip(Int2(block_size=8), tensor)
    assert decoded.tolist() == [[1, -7, 1, 1, -1, 7, -1, 7], [0, 0, 0, 0, 0, -5, 0, 0]]
    # Max (1960) gives 0.1175 for the best four levels of a normal distribution.
    normal = noise(2**16)
    assert (round_trip(Int2(), normal) - normal).square().mean() < 0.1175 * normal.square().mean()


def test_top_k_keeps_the_largest_with_their_signs_at_two_levels():
    tensor = torch.tensor([[0.5, -8, 1, 0, 3, 6, -0.25, -2], [0, 0, 0, 0, 0, -5, 0, 0]])
    decoded = round_trip(TopK(k=4, block_size=8), tensor)
    assert decoded.tolist() == [[0, -7, 0, 0, 2.5, 7, 0, -2.5], [0, 0, 0, 0, 0, -5, 0, 0]]


@pytest.mark.parametrize(
    ("name", "bits"),
    list(zip(ALL, [32, 16.125, 16.125, 8.125, 4.125, 2.25, 0.453125], strict=True)),
)
def test_payloads_are_really_packed(name, bits):
    codec, tensor = as_codec(name), noise(2, 4096)
    payload = codec.encode(tensor)
    assert payload.untyped_storage().nbytes() == bits * tensor.numel() / 8
    assert payload.shape == (codec.payload_bytes(tensor.shape, tensor.dtype),)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ALL)
def test_a_mean_of_payloads_is_weighted_scaled_and_stays_in_range(name, dtype):
    codec, inputs = as_codec(name), [noise(20, 30, seed=seed).to(dtype) for seed in range(2)]
    first, second = (round_trip(codec, each).double() for each in inputs)
    payloads = list(map(codec.encode, inputs))
    mean = codec.decode_mean(payloads, [5e307, 1.5e308], (20, 30), dtype, scales=[1, 0.5])
    expected = (first / 4 + second * 3 / 8).to(dtype)
    torch.testing.assert_close(mean, expected, rtol=0, atol=4 * torch.finfo(dtype).eps)

    huge = codec.encode(torch.tensor([torch.finfo(dtype).max], dtype=dtype))
    for count in range(2, 12):
        assert codec.decode_mean([huge] * count, [1] * count, (1,), dtype).isfinite()


@pytest.mark.parametrize("name", ALL)
def test_a_malformed_payload_is_refused_before_its_tensor_is_allocated(name):
    codec = as_codec(name)
    payload = codec.encode(noise(4096))
    for bad in payload[:-1], payload.repeat(2), payload[None], payload.view(torch.int8), b"", None:
        with pytest.raises(ProtocolError, match="payload"):
            codec.decode(bad, (4096,), torch.float32)
    with pytest.raises(ProtocolError, match="in place of"):
        codec.decode(payload, (2**30, 2**30), torch.float32)  # No machine could allocate it.
    with pytest.raises(ProtocolError, match="NaN or infinity"):
        codec.decode_mean([payload, torch.full_like(payload, 255)], [1, 1], (4096,), torch.float32)


@pytest.mark.parametrize("name", LOSSY)
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from(DTYPES), offset=st.integers(0, 7))
def test_any_bytes_at_any_alignment_are_refused_or_finite(name, seed, dtype, offset):
    codec, generator = as_codec(name), torch.Generator().manual_seed(seed)
    size = offset + codec.payload_bytes((200,), dtype)
    payload = torch.randint(256, (size,), dtype=torch.uint8, generator=generator)[offset:]
    if seed % 2:
        payload &= 0xFB  # Or nearly all of fp16's would hold a NaN.
    try:
        decoded = codec.decode(payload, (200,), dtype)
    except ProtocolError:
        return
    assert decoded.isfinite().all()


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: Int8().encode(torch.tensor([1, math.inf])), "NaN or infinity cannot be encoded"),
        (lambda: Int8().encode(torch.arange(3)), "not torch.int64"),
        (lambda: Int8().encode(torch.ones(3).to_sparse()), "only a dense tensor"),
        (lambda: Lossless().encode([1.0]), "only a dense tensor"),
        (lambda: Int8().payload_bytes((-1, -1), torch.float32), "a size in shape"),
        (lambda: Int8().decode_mean([], [], (1,), torch.float32), "0 payloads"),
        (lambda: Int8().decode_mean([None], [0], (1,), torch.float32), "a weight must be"),
        (lambda: Int8(block_size=0), "block_size must be"),
        (lambda: Int8(block_size=2**21), "at most 1,048,576"),
        (lambda: Int2(block_size=6), "a multiple of 4"),
        (lambda: Int4(block_size=3), "must be even"),
        (lambda: TopK(block_size=1000), "power of two"),
        (lambda: TopK(k=5, block_size=4), "k must be at most"),
        (lambda: as_codec(Int8), "unknown codec .* one of 'none', 'fp16'"),
        (lambda: BySize(-1, large="int8"), "threshold must be"),
        (lambda: ByName(["int8"]), "a dict from text"),
        (lambda: ByRole({"parameter": "zip"}), "unknown codec 'zip'"),
        (lambda: ErrorFeedback(decay=1.5), "at most 1"),
        (lambda: ErrorFeedback(skip=3), "skip must be"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_misuse_is_the_callers_fault(misuse, cause):
    with pytest.raises(UsageError, match=cause):
        misuse()


@pytest.mark.parametrize(
    ("name", "role", "shape", "expected"),
    [
        ("head.weight", "parameter", (100,), "fp16"),
        ("body.weight", "parameter", (10, 10), "int4"),
        ("body.weight", "parameter", (99,), "none"),
        ("body.bias", "parameter", (100,), "int8"),
        ("head.weight", "optimizer", (100,), "bf16"),
    ],
)
def test_choices_nest_and_the_first_pattern_wins(name, role, shape, expected):
    by_name = ByName({"head.*": "fp16", "*.weight": BySize(100, large="int4")}, default="int8")
    choice = ByRole({"parameter": by_name}, default="bf16")
    info = TensorInfo(name=name, role=role, shape=shape, dtype=torch.float32)
    assert choice.codec_for(info) == as_codec(expected)


class Private(Int8):
    def __init__(self, setting):
        super().__init__()
        self._setting = setting


class Slotted(Codec):
    __slots__ = ("setting",)
    block_bytes = encode_blocks = decode_blocks = None

    def __init__(self, setting):
        self.setting = setting


@pytest.mark.parametrize(
    "make",
    [
        Private,
        Slotted,
        lambda n: Private(torch.zeros(5000).index_fill_(0, torch.tensor(2500), n * 1e-9)),
        lambda n: BySize(n, large="int8"),
        lambda n: ByRole({"parameter": ByName({"*": TopK(k=n)})}),
    ],
    ids=["private", "slot", "table", "threshold", "nested"],
)
def test_a_repr_shows_every_setting(make):
    assert repr(make(1)) == repr(make(1)) != repr(make(2))


def test_a_choice_prints_as_it_is_written():
    text = "BySize(threshold=9, large=Int8(block_size=256), small=Lossless())"
    assert repr(BySize(9, large="int8")) == text


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["fp16", "bf16", "int8", "int4"])
def test_stored_records_decode_to_the_bits_of_their_formula(name, dtype):
    codec, tensor = as_codec(name), noise(8, 256).to(dtype)
    records = codec.encode(tensor).view(8, -1)
    scales, codes = records[:, :4].clone().view(torch.float32), records[:, 4:].clone()
    if name == "int4":
        values = ((torch.cat([codes & 15, codes >> 4], dim=1).float() + 8) % 16 - 8) / 7
    elif name == "int8":
        values = codes.view(torch.int8).float() / 127
    else:
        values = codes.view(torch.float16 if name == "fp16" else torch.bfloat16).float()
    assert torch.equal(round_trip(codec, tensor), (values * scales).to(dtype))


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, -math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "half"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_one_bad_scale_or_value_among_halves_is_found(name, half, dtype, bad):
    codec, tensor = as_codec(name), noise(512).to(dtype)
    for start, kind in (0, dtype), (dtype.itemsize + 510, half):
        payload = codec.encode(tensor)
        payload[start : start + kind.itemsize] = torch.tensor([bad], dtype=kind).view(torch.uint8)
        with pytest.raises(ProtocolError, match="NaN or infinity"):
            codec.decode(payload, tensor.shape, dtype)


def test_a_subclass_of_a_built_in_codec_has_its_own_methods_used():
    class Negated(Int8):
        def decode_blocks(self, records, dtype):
            return -super().decode_blocks(records, dtype)

    assert torch.equal(round_trip(Negated(), noise(512)), -round_trip(Int8(), noise(512)))


@pytest.mark.parametrize("name", ["fp16", "int4"])
def test_more_threads_give_the_same_bytes(name):
    codec, tensor, before = as_codec(name), noise(3 * CPU_PIECE_VALUES + 7), torch.get_num_threads()
    results = []
    try:
        for threads in 1, 2:
            torch.set_num_threads(threads)
            results.append((codec.encode(tensor), round_trip(codec, tensor)))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
