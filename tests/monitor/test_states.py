"""The monitor beside simulated runs: the state that it names, and what it saves of them."""

import asyncio
import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch

from peergrad.dht import AsyncDHT
from peergrad.monitor._metrics import render_metrics
from peergrad.monitor._observer import RunObserver
from peergrad.monitor._storage._store import CheckpointStore
from peergrad.optim import Synchronous, list_checkpoints, load_checkpoint
from peergrad.optim.testing import SimulatedPeer
from peergrad.remote._pipeline._core import AsyncPipeline
from peergrad.utils import ClosedError, UsageError

STORED_CHARTS = Path(__file__).with_name("charts-format-1.json")


class Trainer:
    def __init__(self, host, peer, model):
        self.host, self.peer, self.model = host, peer, model
        self.id = str(host.nodes[0].peer_id)
        self.may_train, self.last_step = asyncio.Event(), None
        self.may_train.set()
        self.task = host.spawn(self._run())

    async def _run(self):
        with contextlib.suppress(ClosedError):  # The simulation has ended.
            await self._train()

    async def _train(self):
        while not self.peer.finished and self.peer.global_step != self.last_step:
            await self.may_train.wait()
            await asyncio.sleep(1)
            for weight in self.model.parameters():
                weight.grad = torch.randn_like(weight)
            self.peer.publish(loss=1 / (1 + self.peer.global_step))
            await self.peer.step(batch_size=4)
        await self.peer.close()


class Swarm:
    def __init__(self, sim, seed_host, seed):
        self.sim, self.seed_host, self.seed = sim, seed_host, seed

    async def connect(self):
        host = self.sim.add_host()
        return host, await AsyncDHT(node=await host.start_node(self.seed.addresses)).start()

    async def train(self, run_id="my-run", *, width=4, **options):
        (host, dht), model = await self.connect(), torch.nn.Linear(width, width)
        inner, strategy = (
            torch.optim.SGD(model.parameters(), 0.1),
            Synchronous(target_batch_size=24),
        )
        peer = SimulatedPeer(
            inner, dht, host=host, run_id=run_id, strategy=strategy, model=model, **options
        )
        return Trainer(host, await host.spawn(peer.start()), model)

    async def watch(self, run_id="my-run", folder=None):
        self.monitor_host, dht = await self.connect()
        self.store = folder and CheckpointStore(folder, run_id, seconds_between=600, keep=2)
        self.observer = await self.monitor_host.spawn(RunObserver(dht, run_id, self.store).start())

    async def stop_watching(self):
        await self.observer.close()
        self.store.close()

    async def states_within(self, seconds):
        """Returns each state that the monitor is in, in turn."""
        states = [self.report.state]
        for _ in range(2 * seconds):
            await asyncio.sleep(0.5)
            states += [self.report.state] * (self.report.state != states[-1])
        return states

    @property
    def report(self):
        return self.observer.report()


@pytest.fixture
def new_swarm(sim):
    async def new_swarm():
        host = sim.add_host()
        return Swarm(sim, host, await AsyncDHT(node=await host.start_node()).start())

    return new_swarm


@pytest.mark.large
async def test_it_follows_a_run_from_before_its_start_until_after_its_end(new_swarm):
    swarm = await new_swarm()
    await swarm.watch()
    assert (await swarm.states_within(5))[-1] == "not_begun"
    await swarm.train(min_peers=2, total_steps=20)
    assert await swarm.states_within(120) == ["not_begun", "waiting_for_peers"]
    assert swarm.report.state_text == "Waiting for peers: the run has 1, and min_peers is 2."
    await swarm.train(min_peers=2, total_steps=20)
    assert await swarm.states_within(300) == ["waiting_for_peers", "training", "finished"]
    assert swarm.report.state_text == "Finished at step 20."

    await swarm.watch()  # This one has never seen a peer of the run.
    assert (await swarm.states_within(5))[-1] == "finished"
    assert (swarm.report.global_step, swarm.observer.list_points()) == (20, [])


@pytest.mark.parametrize("min_peers", [1, 2])
@pytest.mark.large
async def test_a_stall_says_since_when_and_on_whom(new_swarm, min_peers):
    swarm = await new_swarm()
    alice, bob = [await swarm.train(name=name, min_peers=min_peers) for name in ("alice", "bob")]
    await swarm.watch()
    await asyncio.sleep(20)
    bob.may_train.clear()
    paused = [bob]
    if min_peers == 1:  # Alice goes on alone.
        assert await swarm.states_within(120) == ["training"]
        alice.may_train.clear()
        paused = [alice, bob]
    paused_at = swarm.seed.node.runtime.wall_clock()
    assert await swarm.states_within(120) == ["training", "stalled"]
    report = swarm.report
    assert report.stalled_on == sorted(each.id for each in paused)
    assert report.state_text.endswith(["from alice and bob.", "from bob."][min_peers - 1])
    assert 0 < report.state_since - paused_at < 15
    bob.may_train.set()
    assert await swarm.states_within(30) == ["stalled", "training"]


@pytest.mark.large
async def test_a_round_that_takes_far_longer_than_those_before_is_a_stall(new_swarm):
    swarm = await new_swarm()
    first = await swarm.train(width=512, min_peers=2)
    await swarm.watch()
    await asyncio.sleep(300)  # This wait for a peer says nothing of how long a round may take.
    await swarm.train(width=512, min_peers=2)
    await asyncio.sleep(20)
    first.host.bandwidth = 5_000
    assert await swarm.states_within(100) == ["training", "stalled"]
    assert "the round of step" in swarm.report.state_text


@pytest.mark.parametrize("how", ["crash", "freeze"])
@pytest.mark.large
async def test_it_tells_trainers_that_have_died_from_a_run_that_has_not_begun(new_swarm, how):
    swarm = await new_swarm()
    trainers = [await swarm.train() for _ in range(2)]
    await swarm.watch()
    await asyncio.sleep(100)
    for each in trainers:
        getattr(each.host, how)()
    assert await swarm.states_within(300) == ["training", "trainers_gone"]
    assert swarm.report.global_step == trainers[0].peer.global_step
    await swarm.watch()
    assert (await swarm.states_within(10))[-1] == "trainers_gone"
    assert swarm.report.global_step > 0


@pytest.mark.large
async def test_a_monitor_that_is_cut_off_does_not_blame_the_trainers(new_swarm, sim):
    swarm = await new_swarm()
    trainer = await swarm.train()
    await swarm.watch()
    await asyncio.sleep(20)
    sim.partition([swarm.monitor_host], [swarm.seed_host, trainer.host])
    assert await swarm.states_within(300) == ["training", "unknown"]
    assert swarm.report.counted_samples_per_second is None
    sim.heal()
    assert await swarm.states_within(180) == ["unknown", "training"]
    assert [bool(each.throughput) for each in swarm.observer.list_points()].count(False) == 1


async def test_with_a_mistyped_id_it_names_the_runs_that_the_swarm_has(new_swarm):
    swarm = await new_swarm()
    for run_id in "another", "my-run":
        await swarm.train(run_id)
    await swarm.watch("my_run")
    assert (await swarm.states_within(15))[-1] == "not_begun"
    assert swarm.report.other_runs == ["my-run", "another"]
    assert swarm.report.state_text.endswith("the swarm has 'my-run' and 'another'.")


@pytest.mark.large_after_first
@pytest.mark.seeds(4)
@pytest.mark.parametrize("total_steps", [None, 9], ids=["closed", "finished"])
async def test_the_last_step_is_saved_though_it_is_not_due(new_swarm, tmp_path, total_steps):
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path)
    trainers = [await swarm.train(width=256, total_steps=total_steps) for _ in range(2)]
    for each in trainers:
        each.last_step = 9
    await asyncio.wait_for(asyncio.gather(*(each.task for each in trainers)), 55)
    saved = load_checkpoint(tmp_path)
    assert (saved["history"]["step"], len(list_checkpoints(tmp_path))) == (9, 2)
    assert torch.equal(saved["weights"]["weight"], trainers[0].model.weight)


async def test_a_trainer_leaves_at_once_if_another_stays_or_the_monitor_cannot_save(
    new_swarm, sim, tmp_path
):
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path / "saved")
    trainers = [await swarm.train() for _ in range(2)]
    await asyncio.sleep(20)
    shutil.rmtree(tmp_path / "saved")
    (tmp_path / "saved").touch()
    for each, has_failed in zip(trainers, [False, True], strict=True):
        each.last_step = each.peer.global_step + 1
        await asyncio.wait_for(each.task, 10)
        assert bool(swarm.report.checkpoints.error) == has_failed


async def test_weights_that_are_edited_at_the_end_hold_close_up_only_briefly(new_swarm, tmp_path):
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path)
    trainer = await swarm.train()
    await asyncio.sleep(20)
    trainer.may_train.clear()
    await asyncio.sleep(3)
    with torch.no_grad():
        trainer.model.weight.add_(1)
    await asyncio.wait_for(trainer.host.spawn(trainer.peer.close()), 15)
    assert "step()" in swarm.report.checkpoints.error
    assert list(list_checkpoints(tmp_path)) == [1]


async def test_the_download_of_an_earlier_step_gives_way_to_the_last(new_swarm, tmp_path):
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path)
    swarm.monitor_host.bandwidth = 25_000  # A download takes over 40 s.
    trainer = await swarm.train(width=512)
    trainer.last_step = 2
    await trainer.task
    assert list(list_checkpoints(tmp_path)) == [2]


async def test_a_trainer_says_so_if_it_loses_the_monitor_that_it_waits_for(
    new_swarm, tmp_path, caplog
):
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path)
    trainer = await swarm.train()
    await asyncio.sleep(20)
    swarm.monitor_host.freeze()
    await asyncio.wait_for(trainer.host.spawn(trainer.peer.close()), 15)
    assert "was lost, and may not have saved the last step" in caplog.text


async def test_a_run_whose_trainer_was_the_seed_ends_as_finished(new_swarm):
    swarm = await new_swarm()
    trainer = await swarm.train(total_steps=3)
    await swarm.watch()
    swarm.seed_host.crash()
    await trainer.task
    trainer.host.crash()
    assert (await swarm.states_within(30))[-1] == "finished"


async def test_the_end_of_an_earlier_run_of_that_id_hides_no_dead_run(new_swarm, tmp_path):
    charts = json.loads(STORED_CHARTS.read_text()) | {"finished": True}
    (tmp_path / "charts.json").write_text(json.dumps(charts))
    swarm = await new_swarm()
    trainer = await swarm.train()
    trainer.last_step = 2
    await trainer.task
    await swarm.watch(folder=tmp_path)
    assert (await swarm.states_within(10))[-1] == "trainers_gone"


async def test_the_charts_and_the_end_outlast_a_restart_with_a_new_seed(new_swarm, tmp_path):
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path)
    await (await swarm.train(total_steps=5)).task
    await asyncio.sleep(10)
    points = swarm.observer.list_points()
    await swarm.stop_watching()
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path)
    assert (await swarm.states_within(5))[-1] == "finished"
    assert swarm.observer.list_points() == points
    assert len([each for each in points if "loss" in each.values]) > 20


async def test_a_killed_monitor_loses_half_a_minute_and_its_charts_show_the_gap(
    new_swarm, tmp_path
):
    swarm = await new_swarm()
    await swarm.train()
    await swarm.watch(folder=tmp_path)
    await asyncio.sleep(100)
    swarm.monitor_host.crash()
    swarm.store.close()
    await swarm.watch(folder=tmp_path)
    await asyncio.sleep(10)
    is_drawn = [bool(each.throughput) for each in swarm.observer.list_points()]
    assert (is_drawn.count(False), 70 <= is_drawn.index(False) <= 100) == (1, True)


def charts_in(folder, text):
    (folder / "charts.json").write_text(text)
    store = CheckpointStore(folder, "my-run", seconds_between=600, keep=2)
    try:
        return store.read_charts()
    finally:
        store.close()


def test_charts_of_format_1_open(tmp_path):
    charts = charts_in(tmp_path, STORED_CHARTS.read_text())
    assert (charts.global_step, charts.total_samples, charts.samples_per_point) == (7, 168, 2)
    assert [each.values for each in charts.points] == [{"loss": 0.5}, {}, {"loss": 0.25}]


@pytest.mark.parametrize("text", ["", "[]", '{"peergrad_charts": 1, "run_id": "my-run"}'])
def test_damaged_charts_are_set_aside(tmp_path, caplog, text):
    assert charts_in(tmp_path, text).points == []
    assert (tmp_path / "charts.damaged").read_text() == text
    assert "is damaged" in caplog.text


def test_charts_of_a_later_format_are_refused(tmp_path):
    with pytest.raises(UsageError, match="upgrade peergrad"):
        charts_in(tmp_path, json.dumps({"peergrad_charts": 2}))


class StagePeer:
    """Each piece of its work takes `seconds`."""

    def __init__(self, host, dht, stage, seconds):
        self.host, self.id, self.seconds = host, str(dht.peer_id), seconds
        self.may_train = asyncio.Event()
        self.may_train.set()
        self.core = AsyncPipeline(
            dht,
            self._compute,
            run_id="my-run",
            stages=[lambda: torch.nn.Linear(2, 2)] * 3,
            stage=stage,
            loss=torch.nn.functional.mse_loss,
            optimizer=lambda module: torch.optim.SGD(module.parameters(), 0.01),
            strategy=Synchronous(target_batch_size=4),
            name=f"of stage {stage}",
        )
        host.spawn(self._train())

    async def _compute(self, function):
        await asyncio.sleep(self.seconds)
        return function()

    async def _train(self):
        batches = itertools.repeat((torch.ones(1, 2), torch.ones(1, 2)))
        with contextlib.suppress(ClosedError):
            await (await self.core.start()).arrive()
            while await self.may_train.wait():
                await self.core.step(batches)


@pytest.mark.large
async def test_a_pipelines_stages_are_listed_and_one_that_lacks_is_named(new_swarm, tmp_path):
    swarm = await new_swarm()
    await swarm.watch(folder=tmp_path)
    first, middle = [StagePeer(*await swarm.connect(), stage, 0.1 + stage) for stage in range(2)]
    await asyncio.sleep(10)
    assert swarm.report.state_text == "Waiting for peers: stage 2 has no replica."

    last = StagePeer(*await swarm.connect(), 2, 0.1)
    await asyncio.sleep(60)
    report = swarm.report
    assert (report.state, report.bottleneck) == ("training", 1)
    assert [each.replicas for each in report.stages] == [
        [each.id] for each in (first, middle, last)
    ]
    assert report.stages[1].batches_per_second == pytest.approx(1 / 2.2)
    assert report.total_samples == 4 * report.global_step > 0
    assert report.values["loss"] > 0
    assert "save their own stages" in report.checkpoints.error
    assert b'peergrad_stage_replicas{stage="1"} 1.0' in render_metrics(report)

    last.may_train.clear()
    await asyncio.sleep(60)
    assert (swarm.report.state, swarm.report.stalled_on) == ("stalled", [last.id])
    middle.host.crash()
    await asyncio.sleep(5)
    assert swarm.report.state_text == "Waiting for peers: stage 1 has no replica."
    await swarm.stop_watching()
