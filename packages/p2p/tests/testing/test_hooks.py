"""The simulator's hooks around each write, and its delays of offloaded work."""

import asyncio
import contextlib

import pytest

from peergrad.p2p.testing import Simulation, current_host
from peergrad.utils import PeergradError, wait_at_most

PROTOCOL = "/letters/1"


class Letters:
    """One host writes four letters to another, with no pause between them."""

    async def start(self, sim):
        self.writer, self.reader = sim.add_host(bandwidth=1e5), sim.add_host()
        self.written, self.read = b"", b""
        self.server = await self.reader.start_node()
        self.server.add_handler(PROTOCOL, self._read)
        self.client = await self.writer.start_node(self.server.addresses)
        return self

    async def send(self):
        self.writer.spawn(self._write())
        await asyncio.sleep(1)

    async def _write(self):
        stream = await self.client.open_stream(self.server.peer_id, PROTOCOL)
        # A crashed host's tasks run again when the simulation ends, and find their streams broken.
        with contextlib.suppress(PeergradError), stream:
            for letter in b"a", b"b", b"c", b"d":
                await stream.write(letter)
                self.written += letter

    async def _read(self, stream):
        while letters := await stream.read():
            self.read += letters


async def test_hooks_see_who_writes_what_to_whom(sim):
    letters, before, after = await Letters().start(sim), [], []
    await asyncio.sleep(1)
    sim.watch_writes(before=before.append, after=after.append)
    await letters.send()
    assert before == after
    answer, *writes = before
    assert (answer.sender, answer.protocol) == (letters.reader, "/multistream/1.0.0")
    assert [write.data for write in writes] == [b"a", b"b", b"c", b"d"]
    assert {(write.sender, write.receiver, write.protocol) for write in writes} == {
        (letters.writer, letters.server.peer_id, PROTOCOL)
    }
    sim.watch_writes()
    await letters.send()
    assert len(before) == 5


async def test_a_reply_is_seen_under_the_protocol_of_its_stream(sim):
    letters, writes = await Letters().start(sim), []
    sim.watch_writes(before=writes.append)
    await letters.client.ping(letters.server.peer_id)
    senders = [write.sender for write in writes if write.protocol == "/ipfs/ping/1.0.0"]
    assert senders == [letters.writer, letters.reader]


@pytest.mark.parametrize("fault", ["crash", "freeze", "partition"])
@pytest.mark.parametrize(("moment", "letter"), [("before", b"a"), ("after", b"c")])
async def test_a_fault_falls_just_before_or_just_after_a_write(sim, fault, moment, letter):
    letters = await Letters().start(sim)

    def strike(write):
        if write.data == letter and fault == "partition":
            sim.partition([letters.writer], [letters.reader])
        elif write.data == letter:
            getattr(write.sender, fault)()

    sim.watch_writes(**{moment: strike})
    await letters.send()
    assert letters.read == (b"" if moment == "before" else b"abc")
    if fault != "partition":
        assert letters.written == letters.read[:-1]
    sim.heal()
    letters.writer.thaw()
    await asyncio.sleep(1)
    assert (letters.read == b"abcd") == (fault != "crash")


async def test_code_knows_its_host_and_a_host_its_nodes(sim):
    letters, seen = await Letters().start(sim), []

    async def note(_=None):
        seen.append(current_host())

    letters.server.add_handler("/note/1", note)
    await note()
    await letters.writer.spawn(note())
    with await letters.client.open_stream(letters.server.peer_id, "/note/1") as stream:
        await stream.at_end()
    assert seen == [None, letters.writer, letters.reader]
    assert letters.writer.nodes == (letters.client,)


def order_of_offloaded_work(seed, offload_delay):
    sim, order = Simulation(seed=seed), []
    offload = sim.add_host(offload_delay=offload_delay).runtime.offload

    async def main():
        await asyncio.gather(*(offload(lambda job=job: order.append(job)) for job in range(8)))
        assert sim.now <= offload_delay

    sim.run(main())
    return order


def test_the_seed_orders_delayed_work():
    assert order_of_offloaded_work(1, 0) == list(range(8))
    assert order_of_offloaded_work(1, 0.5) == order_of_offloaded_work(1, 0.5)
    assert order_of_offloaded_work(1, 0.5) != order_of_offloaded_work(2, 0.5)


async def test_delayed_work_ends_like_a_thread(sim):
    offload, done = sim.add_host(offload_delay=1).runtime.offload, []
    assert await offload(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        await offload(lambda: 1 / 0)
    assert not await wait_at_most(0, offload(lambda: done.append(True)))
    assert not done
    await asyncio.sleep(1)
    assert done


def test_no_hook_runs_while_the_simulation_shuts_down():
    simulation, writes = Simulation(), []

    async def answer_at_the_end(stream):
        try:
            await asyncio.Future()
        finally:
            await stream.write(b"goodbye")

    async def main():
        server = await simulation.add_host().start_node()
        server.add_handler("/late/1", answer_at_the_end)
        client = await simulation.add_host().start_node(server.addresses)
        await client.open_stream(server.peer_id, "/late/1")
        simulation.watch_writes(before=lambda write: writes.append(write.data))

    simulation.run(main())
    assert b"goodbye" not in writes
