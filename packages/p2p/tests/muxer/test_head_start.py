"""On a long path, a new stream takes up some of the window that the last one had grown."""

import asyncio

import pytest

from peergrad.p2p._muxer._frames import FrameType, Header
from peergrad.p2p._muxer._head_start import HeadStart
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._receive_buffer import WindowBudget
from peergrad.utils import ProtocolError

SIZE, PROTOCOL = 2**21, "/test/1"
BUDGET_BYTES = MuxerLimits().window_budget_bytes


class Pair:
    async def start(self, sim, *, delay, max_window=2 * SIZE):
        async def count(stream):
            stream.limit_window(max_window)
            stream.widen_window(2 * SIZE)
            await stream.read_into(bytearray(SIZE))
            assert await stream.at_end()

        self.sim = sim
        self.server = await sim.add_host(delay=delay).start_node()
        self.server.add_handler(PROTOCOL, count)
        self.client = await sim.add_host().start_node(self.server.addresses)
        await self.client.ping(self.server.peer_id)
        await asyncio.sleep(1)
        [connection] = self.server._connections.pool.plain_connections
        self.budget = connection.session._context.budget
        return self

    async def upload(self, *, takes_head_start=True):
        began_at = self.sim.now
        with await self.client.open_stream(self.server.peer_id, PROTOCOL, lazy=True) as stream:
            if takes_head_start:
                stream.take_head_start()
            await stream.write(bytes(SIZE))
            stream.close_write()
            assert await stream.at_end()
        seconds = self.sim.now - began_at
        await asyncio.sleep(1)
        return seconds


async def test_later_streams_save_a_round_trip(sim):
    pair = await Pair().start(sim, delay=0.05)
    assert [await pair.upload() for _ in range(3)] == pytest.approx([0.2, 0.1, 0.1], abs=0.01)
    assert await pair.upload(takes_head_start=False) == pytest.approx(0.2, abs=0.01)


async def test_what_is_granted_stays_within_the_last_streams_limit_and_goes_back_at_the_end(sim):
    pair = await Pair().start(sim, delay=0.05, max_window=2**19)
    for _ in range(4):
        await pair.upload()
        assert pair.budget.left == BUDGET_BYTES - 2**18
    await pair.client.close()
    await asyncio.sleep(1)
    assert pair.budget.left == BUDGET_BYTES


async def test_a_short_path_gets_none(sim):
    pair = await Pair().start(sim, delay=0.001)
    await pair.upload()
    assert pair.budget.left == BUDGET_BYTES


def claim_of(size):
    return Header(FrameType.HEAD_START, 0, 1, size)


def test_grants_leave_the_budgets_reserve():
    budget, sent = WindowBudget(1000, reserve=400), []
    for _ in range(3):
        HeadStart(budget, 500, sent.append).grant(800)
    assert ([each.length for each in sent], budget.left) == ([500, 100], 400)


def test_a_claim_for_a_stream_that_has_ended_goes_back_and_cannot_be_repeated():
    budget = WindowBudget(1000)
    head_start = HeadStart(budget, 500, lambda _: None)
    head_start.grant(500)
    head_start.receive(claim_of(500), None)
    assert budget.left == 1000
    with pytest.raises(ProtocolError, match="was not granted"):
        head_start.receive(claim_of(1), None)
