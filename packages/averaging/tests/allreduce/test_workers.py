"""The work on a round's chunks leaves the loop, and never outlasts its attempt."""

import asyncio
import threading
from contextlib import ExitStack

import pytest
import torch

from peergrad.averaging import Averager
from peergrad.averaging._allreduce._segments import EncodedSegment, PlainSegment
from peergrad.averaging._allreduce._workers import MAX_BYTES_ON_LOOP, compute
from peergrad.dht import DHT


@pytest.mark.parametrize(("codec", "kind"), [("none", PlainSegment), ("int8", EncodedSegment)])
def test_sums_and_checks_run_on_no_loop(monkeypatch, codec, kind):
    threads = {"reduce": set(), "check": set()}
    for name, seen in threads.items():

        def note(*arguments, seen=seen, method=getattr(kind, name)):  # noqa: B008
            seen.add(threading.current_thread())
            return method(*arguments)

        monkeypatch.setattr(kind, name, note)

    async def own_thread():
        return threading.current_thread()

    with ExitStack() as stack:
        first = stack.enter_context(DHT())
        dhts = first, stack.enter_context(DHT(first.addresses))
        averagers = [stack.enter_context(Averager(dht, "test", codec=codec)) for dht in dhts]
        for call in [each.submit([torch.ones(380_000)]) for each in averagers]:
            call.result()
        loops = {dht.node.submit(own_thread()).result() for dht in dhts}
    assert all(seen and not seen & loops for seen in threads.values())


async def test_a_cancellation_waits_for_the_thread(sim):
    host, done = sim.add_host(offload_delay=1), []
    work = compute(lambda: done.append(True), MAX_BYTES_ON_LOOP + 1, host.runtime.offload)
    task = host.spawn(work)
    for _ in range(2):
        await asyncio.sleep(1e-6)
        task.cancel()
    assert not done
    await asyncio.wait([task])
    assert task.cancelled()
    assert done
