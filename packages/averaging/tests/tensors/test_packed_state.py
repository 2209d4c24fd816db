import pytest
import torch

from peergrad.averaging import PackedState
from peergrad.averaging._tensors._packed_state import (
    MAX_OUTLINE_BYTES,
    MAX_OUTLINE_CONTAINERS,
    MAX_TENSORS,
)
from peergrad.utils import ProtocolError, UsageError, deserialize, serialize

TENSOR = "<peergrad: tensor>"
DTYPES = [torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]


def test_the_outline_keeps_its_format():
    weight = torch.empty(2, 3, device="meta")
    packed = PackedState.of({"a": [weight, (1, None)]})
    assert packed.outline == serialize({"a": [{TENSOR: ("float32", (2, 3))}, (1, None)]})
    assert packed.unpack()["a"][0] is packed.tensors[0] is weight


@pytest.mark.parametrize(
    "tensor",
    [
        *(torch.arange(6).view(2, 3).to(dtype) for dtype in DTYPES),
        torch.tensor(1.5),
        torch.empty(0, 3),
        torch.arange(6.0).view(2, 3).T,
        torch.arange(6.0)[2::9],
        torch.ones(1).expand(4),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.eye(3).to_sparse(),
        torch.nn.Parameter(torch.ones(3)),
    ],
)
def test_an_empty_state_is_filled_through_its_raw_bytes(tensor):
    packed = PackedState.of({"step": 3, 7: (tensor,)})
    copy = PackedState.empty(packed.outline)
    for target, source in zip(copy.raw(), packed.raw(), strict=True):
        target[:] = source
    state = copy.unpack()
    assert (state["step"], state[7][0].dtype) == (3, tensor.dtype)
    assert state[7][0].tolist() == tensor.to_dense().tolist()


@pytest.mark.parametrize(
    "description",
    [
        None,
        ("nn", (1,)),
        ("qint8", (1,)),
        ("float32", [1]),
        ("float32", (-1,)),
        ("float32", (True,)),
        ("float32", (1,) * 65),
        ("float32", (0, 2**62, 2**62)),
        ("float32", (26,)),
    ],
)
def test_a_bad_outline_is_refused(description):
    with pytest.raises(ProtocolError):
        PackedState.empty(serialize([{TENSOR: description}]), max_bytes=100)


@pytest.mark.parametrize("state", [{"f": print}, {TENSOR: 1}])
def test_what_cannot_travel_is_refused(state):
    with pytest.raises(UsageError):
        PackedState.of(state)


def test_an_outline_has_room_for_a_rich_state_of_100_000_weights():
    """A 500th of that state must fit in a 500th of each limit."""
    tensor = torch.empty(4096, 14336, dtype=torch.bfloat16, device="meta")
    moments = dict.fromkeys([f"running_moment_{index}" for index in range(8)], tensor)
    indices = range(99_800, 100_000)
    names = [f"model.layers.{index}.mlp.experts.0.down_proj.weight" for index in indices]
    packed = PackedState.of([dict.fromkeys(names, tensor), dict.fromkeys(indices, moments)])
    assert len(packed.tensors) <= MAX_TENSORS // 500
    deserialize(
        packed.outline,
        max_bytes=MAX_OUTLINE_BYTES // 500,
        max_containers=MAX_OUTLINE_CONTAINERS // 500,
    )


def test_a_state_of_too_many_tensors_is_refused_by_their_number(monkeypatch):
    monkeypatch.setattr("peergrad.averaging._tensors._packed_state.MAX_TENSORS", 2)
    PackedState.of([torch.ones(1)] * 2)
    with pytest.raises(UsageError, match="the state has 3 tensors, and the limit is 2"):
        PackedState.of([torch.ones(1)] * 3)
