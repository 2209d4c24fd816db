"""`TensorChannel` carries any tree whole, and takes nothing on trust from a peer."""

import asyncio

import pytest
import torch

from peergrad.averaging import ByRole, EncodedTree, Int8, Lossless, PackedState, TensorChannel, TopK
from peergrad.averaging._channel._wire_pb2 import Head
from peergrad.utils import DeadlineError, ProtocolError, UsageError

CPU, NONE = torch.device("cpu"), Lossless()


async def connect(sim, **link):
    """Returns both ends of a stream."""
    server = await sim.add_host(**link).start_node()
    client = await sim.add_host().start_node(server.addresses)
    accepted = asyncio.Future()

    async def hold(stream):
        accepted.set_result(stream)
        await asyncio.Event().wait()

    server.add_handler("/test/1", hold)
    return await client.open_stream(server.peer_id, "/test/1"), await accepted


async def cross(sim, tree, codec=NONE, receivers_codec=None, **link):
    sender, receiver = (TensorChannel(each, stall_seconds=5) for each in await connect(sim, **link))
    sending = asyncio.create_task(sender.send(b"header", [EncodedTree.of(tree, codec)]))
    assert await receiver.receive_header() == b"header"
    [arrived] = await receiver.receive_trees(receivers_codec or codec)
    await sending
    assert arrived.nbytes == receiver.announced_bytes
    return arrived.decode(CPU)


@pytest.mark.parametrize("rows", [1, 300])
async def test_every_kind_of_tensor_and_plain_value_arrives_as_it_was(sim, rows):
    tensors = [
        torch.randn(rows, 1000),
        torch.randn(3, 5).T,
        torch.randn(1).expand(4),
        torch.randn(2, dtype=torch.complex64).conj(),
        torch.randn(4, dtype=torch.bfloat16),
        torch.tensor(torch.inf),
        torch.empty(0, 3),
        torch.tensor([True, False]),
        torch.nn.Parameter(torch.randn(2)),
    ]
    plain = {"text": "é", 3: (None, 1.5, [b"x", True])}
    arrived = await cross(sim, {"tensors": tensors, "plain": plain})
    assert arrived["plain"] == plain
    torch.testing.assert_close(arrived["tensors"], tensors, rtol=0, atol=0)


def test_a_contiguous_tensor_is_not_copied_either_way():
    tensor = torch.randn(100)
    [decoded] = EncodedTree.of([tensor], NONE).decode(CPU)
    assert decoded.data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("codec", [Int8(), TopK()])
async def test_a_codec_takes_only_the_finite_floats_that_it_is_chosen_for(sim, codec):
    values = torch.randn(8192)
    others = [torch.arange(5000), torch.full([5000], -torch.inf)]
    tree = {"lossy": [values, *others], "exact": values}
    arrived = await cross(sim, tree, ByRole({"lossy": codec}))
    expected = codec.decode(codec.encode(values), [8192], torch.float32)
    assert not torch.equal(expected, values)
    torch.testing.assert_close(arrived, tree | {"lossy": [expected, *others]}, rtol=0, atol=0)


async def test_another_codec_than_the_receivers_is_refused(sim):
    with pytest.raises(ProtocolError, match="with the codec 'int8'"):
        await cross(sim, [torch.randn(1024)], Int8(), NONE)


async def test_a_slow_link_is_no_stall(sim):
    await cross(sim, [torch.zeros(2**19)], bandwidth=100_000)
    assert sim.now > 20


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ([torch.eye(2).to_sparse()], "only dense tensors"),
        ({"cache": [object()]}, "a object in 'cache', and only tensors"),
        (["x" * 2**20], "the limit is 1,048,576"),
        ([torch.zeros(1).expand(2**33)], "the limit is 17,179,869,184"),
    ],
)
def test_what_cannot_travel_is_refused_at_once(tree, cause):
    with pytest.raises(UsageError, match=cause):
        EncodedTree.of(tree, NONE)


def head_of(*outlines, **fields):
    return Head(trees=[Head.Tree(outline=each) for each in outlines], **fields).SerializeToString()


SMALL, HUGE = (PackedState.of([torch.empty(size, device="meta")]).outline for size in (1, 2**40))


@pytest.mark.parametrize(
    "head",
    [
        b"\xff",
        head_of(b"\xc1"),
        head_of(HUGE),
        head_of(*[b"\1"] * 5),
        head_of(SMALL, payloads=b"1"),
    ],
    ids=["garbage", "outline", "size", "trees", "payloads"],
)
async def test_a_malformed_head_is_a_protocol_error(sim, head):
    async def receive(channel):
        await channel.receive_header()
        await channel.receive_trees(NONE)

    ours, theirs = await connect(sim)
    await theirs.write_message(head)
    with pytest.raises(ProtocolError):
        await receive(TensorChannel(ours, stall_seconds=5))


async def test_a_live_peer_that_stops_in_mid_message_is_given_up_in_either_direction(sim):
    tree = EncodedTree.of([torch.zeros(2**20)], NONE)
    ours, _ = await connect(sim)
    with pytest.raises(DeadlineError, match="for 5 s"):
        await TensorChannel(ours, stall_seconds=5).send(b"", [tree])
    ours, theirs = await connect(sim)
    await theirs.write_message(head_of(tree.outline.data))
    await (channel := TensorChannel(ours, stall_seconds=5)).receive_header()
    with pytest.raises(DeadlineError, match="for 5 s"):
        await channel.receive_trees(NONE)
