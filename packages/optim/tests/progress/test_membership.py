"""A run's one membership: its statuses, and who shares it."""

import asyncio
import math
from dataclasses import replace

import pytest

from peergrad.averaging import AsyncAverager
from peergrad.dht import AsyncDHT
from peergrad.optim import Synchronous
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Pace, Status
from peergrad.optim._progress._view import RunView
from peergrad.optim._progress._wire_pb2 import StatusMessage
from peergrad.optim._state._history import History
from peergrad.optim.testing import SimulatedPeer
from peergrad.utils import ProtocolError

FULL = Status(
    phase=Phase.READY,
    history=History(digest=bytes(16)).extend(7, b"").extend_by_empty_round(b"").with_end(True),
    pace=Pace(**{name: type(zero)(2) for name, zero in vars(Pace()).items()}),
    config_digest=b"config",
    ticket=3,
    is_restored=True,
    outworked=b"rival",
    ready_samples=5,
    needs_round=True,
    is_stale=True,
    follows="first",
)


def test_every_field_of_a_status_travels():
    assert Status.decode(FULL.encode()) == FULL
    assert len(StatusMessage.FromString(FULL.encode()).ListFields()) == len(
        StatusMessage.DESCRIPTOR.fields
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"samples_per_second": math.nan}, "a rate of nan"),
        ({"samples_per_second": -1}, "a rate of -1"),
        ({"phase": len(Phase)}, "unknown phase"),
        ({"digest": b"short"}, "history is malformed"),
    ],
)
def test_a_malformed_status_is_refused(fields, cause):
    with pytest.raises(ProtocolError, match=cause):
        Status.decode(FULL.encode() + StatusMessage(**fields).SerializeToString())


async def test_reports_that_nobody_asks_about_copy_no_table(join, monkeypatch):
    idle, *others = [await join(seed) for seed in range(4)]
    await asyncio.sleep(1)
    views, make = [], RunView.__init__
    monkeypatch.setattr(RunView, "__init__", lambda *a, **k: views.append(1) or make(*a, **k))
    for samples in range(1, 11):
        for peer in others:
            ours = peer.client.position.status
            peer.client._membership.publish(replace(ours, pace=Pace(samples=samples)))
    await asyncio.sleep(1)
    assert not views
    assert [each.pace.samples for each in idle.client.view.reports.values()] == [10] * 3
    assert idle.client.view is idle.client.view
    assert len(views) == 1


async def test_an_observer_is_a_member_of_the_run_but_no_averager(sim, join, observe):
    trainer, host = await join(), sim.add_host()
    await observe(host)
    assert list(trainer.client.view.reports) == [host.nodes[0].peer_id]
    assert trainer.client._averager.peers == ()


async def test_a_step_calls_the_averager_once_whoever_comes_and_goes(sim, join, monkeypatch):
    caller, slow, doomed = [await join(seed, min_peers=2, target_batch_size=4) for seed in range(3)]
    calls, average = [], AsyncAverager.average

    def count(averager, *arguments, **options):
        calls.append(averager is caller.client._averager)
        return average(averager, *arguments, **options)

    monkeypatch.setattr(AsyncAverager, "average", count)
    training = [caller.train(1), slow.train(1, seconds=20)]
    await asyncio.sleep(3)
    doomed.host.crash()
    late = await join(3, min_peers=2, target_batch_size=4)
    await asyncio.gather(*training, late.train(1, seconds=5))
    assert caller.rounds[0].weights.keys() == {caller.id, slow.id, late.id}
    assert sum(calls) == 1


async def test_a_replica_that_refuses_our_records_does_not_stop_the_peer(sim, learner):
    seed = await AsyncDHT(node=await sim.add_host().start_node()).start()
    host, alone = sim.add_host(), learner()
    dht = await AsyncDHT(node=await host.start_node(seed.addresses, listen=())).start()
    options = {"host": host, "run_id": "run", "strategy": Synchronous(target_batch_size=4)}
    peer = await SimulatedPeer(alone.inner, dht, **options).start()
    seed.add_validator(lambda _: False)
    await asyncio.sleep(300)
    alone.compute_batch(4, 0)
    await peer.step(batch_size=4)
    assert peer.global_step == 1
