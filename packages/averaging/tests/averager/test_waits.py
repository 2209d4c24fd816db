"""Each wait of an averager ends, raises, or says at intervals what it waits for."""

import asyncio
import multiprocessing
import warnings

import pytest
import torch

from peergrad.averaging import Averager, StateTransfer
from peergrad.averaging._commit._commit import Commit
from peergrad.dht import DHT
from peergrad.utils import InternalError, UsageError


def fail(*_, **__):
    raise KeyError("a bug")


async def test_a_slow_exchange_says_how_far_it_is(swarm, caplog):
    peers = await swarm.fixed(2, {"bandwidth": 20_000})
    await asyncio.gather(*(peer.average([torch.ones(250_000)]) for peer in peers))
    for peer in peers:
        assert f"and more is due from {peer.id}" in caplog.text
    assert all("the exchange has sent" in each for each in caplog.messages)


async def test_a_commit_names_the_member_that_it_waits_for(swarm, caplog, monkeypatch):
    leader, member = peers = await swarm.fixed(2)
    monkeypatch.setattr(Commit, "receive", lambda *_: None)
    calls = [peer.average([torch.ones(1)]) for peer in peers]
    await asyncio.sleep(70)
    start = "'test' is waiting: a round is under way: the verdict needs a word from"
    assert sorted(caplog.messages) == sorted([f"{start} {leader.id}", f"{start} {member.id}"] * 2)
    for call in calls:
        call.cancel()


async def test_a_call_behind_another_says_so(swarm, caplog):
    [peer] = await swarm.fixed(1)
    calls = [peer.average([torch.ones(1)]) for _ in range(2)]
    await asyncio.sleep(70)
    assert caplog.text.count("an earlier call on this averager is still running") == 2
    for call in calls:
        call.cancel()


@pytest.mark.logs_errors
async def test_an_averager_whose_membership_dies_raises_and_leaves(swarm, monkeypatch):
    broken, other = await swarm.of(2)
    calls = [broken.average([torch.ones(1)]) for _ in range(2)]
    monkeypatch.setattr(broken.averager._membership, "refresh", fail)
    for call in calls:
        with pytest.raises(InternalError, match="a bug"):
            await call
    await asyncio.sleep(1)
    assert other.averager.peers == ()
    assert await broken.dht.store("the table", "goes on")


async def test_a_link_whose_writer_dies_is_made_anew(swarm):
    peers = await swarm.fixed(2)
    for task in asyncio.all_tasks():
        if task.get_coro().__qualname__ == "Links._write":
            task.cancel()
    results = await asyncio.gather(*(peer.average([torch.ones(1)], timeout=20) for peer in peers))
    assert len(results[0].weights) == 2


@pytest.mark.logs_errors
def test_the_futures_of_a_node_whose_loop_is_stopped_raise():
    async def stop():
        asyncio.get_running_loop().stop()

    with DHT() as dht, Averager(dht, "test") as averager:
        futures = [averager.submit([torch.ones(1)]) for _ in range(2)]
        dht.node.submit(stop())
        for call in *(each.result for each in futures), lambda: averager.average([torch.ones(1)]):
            with pytest.raises(InternalError, match="loop stopped"):
                call()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it forks")
def test_every_service_raises_in_a_forked_child():
    def child():
        for call in (
            lambda: dht.get("key"),
            lambda: averager.average([ours]),
            lambda: averager.submit([ours]),
            lambda: averager.peers,
            lambda: transfer.download([]),
            lambda: Averager(dht, "other"),
            future.result,
        ):
            with pytest.raises(UsageError, match="fork"):
                call()
        for service in transfer, averager, dht:
            service.close()

    with DHT() as dht, DHT(dht.addresses) as other:
        averager, transfer, ours = Averager(dht, "test"), StateTransfer(dht, "test"), torch.ones(1)
        future = averager.submit([ours])
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()  # From 3.12 on, Python warns of a fork beside threads.
        process.join()
        assert process.exitcode == 0
        assert Averager(other, "test").average([torch.zeros(1)]) == future.result()
        assert ours.item() == 0.5
