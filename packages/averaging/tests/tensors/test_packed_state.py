import pytest
import torch

from peergrad.averaging import PackedState
from peergrad.utils import ProtocolError, UsageError, serialize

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
