"""Who begins a run and with whose weights, and when a newcomer must not begin one."""

import asyncio
import copy
from dataclasses import replace

import pytest

from peergrad.averaging import Attribute, Membership
from peergrad.optim import DiLoCo
from peergrad.optim._progress._membership import ATTRIBUTE
from peergrad.utils import MismatchError, TaskOwner

seeds = pytest.mark.seeds(4)


def with_clock(host, seconds):
    wall_clock = host.runtime.wall_clock
    host.runtime = replace(host.runtime, wall_clock=lambda: wall_clock() + seconds)
    return host


@pytest.mark.large
@seeds
async def test_of_peers_that_wait_together_the_earliest_gives_the_weights(sim, join, learner):
    """Their ids are in any order, and each one's clock is further behind."""
    (await join(9)).host.crash()
    joining = []
    for seed in range(4):
        host = with_clock(sim.add_host(), -3600 * seed)
        joining.append(asyncio.create_task(join(seed, host=host)))
        await asyncio.sleep(8)
    for peer in await asyncio.gather(*joining):
        peer.assert_equals(learner(0))


@seeds
async def test_peers_that_began_apart_take_the_earliers_weights(join, join_apart, learner):
    first, second = await join_apart()
    assert first.history != second.history
    await asyncio.gather(*(peer.drive(peer.driver.step(None)) for peer in (first, second)))
    second.assert_equals(learner(0))
    assert (first.loads, second.loads) == (0, 1)


@seeds
@pytest.mark.parametrize("steps", [0, 1])
async def test_a_checkpoint_wins_over_the_fresh_weights_of_earlier_peers(join, steps):
    strategy = DiLoCo(inner_steps=4)
    saved = await join(9, strategy=strategy)
    await saved.train(steps, sizes=(1,))
    checkpoint = copy.deepcopy(saved.local.checkpoint())
    await saved.close()
    *fresh, restored = [await join(seed, strategy=strategy) for seed in range(3)]
    await asyncio.gather(*(peer.take_batch(size=50) for peer in fresh))
    await restored.drive(restored.driver.load(restored.local.read_checkpoint(checkpoint)))
    await asyncio.gather(*(peer.train(steps + 1) for peer in [*fresh, restored]))
    assert {peer.applied_rounds[-1].parent for peer in [*fresh, restored]} == {saved.history}


@pytest.mark.large
async def test_placeholder_weights_wait_for_a_run_and_say_so(join, learner, caplog):
    waiting = [asyncio.create_task(join(seed, begins_run=False)) for seed in (1, 2)]
    await asyncio.sleep(1000)
    assert not any(each.done() for each in waiting)
    assert caplog.text.count("nobody has begun it") > 2 * 1000 / 31
    for peer in [await join(0), *await asyncio.gather(*waiting)]:
        peer.assert_equals(learner(0))


@pytest.mark.large
@pytest.mark.usefixtures("no_detours")
async def test_a_newcomer_that_cannot_dial_a_holder_keeps_trying_and_says_so(sim, join, caplog):
    holder, host = await join(0), sim.add_host()
    await holder.train(2)
    sim.partition([holder.host], [host])
    joining = asyncio.create_task(join(1, host=host))
    await asyncio.sleep(1000)
    assert not joining.done()
    assert caplog.text.count(f"may hold it and do not answer, such as {holder.id}") > 25
    sim.heal()
    (await joining).assert_equals(holder)


@pytest.mark.usefixtures("no_detours")
async def test_a_newcomer_that_loses_the_dht_does_not_take_the_run_for_gone(sim, join, caplog):
    holder = await join(0)
    await holder.train(2)
    others, host = list(sim.hosts), sim.add_host()
    sim.partition([holder.host], [host])
    joining = asyncio.create_task(join(1, host=host))
    await asyncio.sleep(30)
    sim.partition(others, [host])
    await asyncio.sleep(300)
    assert "has lost touch with the swarm" in caplog.text
    sim.heal()
    assert (await joining).step == 2


@pytest.mark.parametrize("fault", ["crash", "freeze"])
async def test_a_newcomer_begins_the_run_once_no_holder_is_listed(sim, join, learner, fault):
    holder = await join(0)
    await holder.train(2)
    getattr(holder.host, fault)()
    lost_at = sim.now
    (await join(1)).assert_equals(learner(1))
    assert 60 < sim.now - lost_at < 125


async def test_a_dead_peer_that_held_nothing_is_not_waited_for(sim, join, observe):
    await observe(host := sim.add_host())
    helper = await join(is_helper=True)
    await asyncio.sleep(1)
    host.crash()
    helper.host.crash()
    lost_at = sim.now
    await join()
    assert sim.now - lost_at < 10


@pytest.mark.large
@pytest.mark.usefixtures("no_detours")
async def test_a_helper_that_holds_the_run_is_waited_for(sim, join):
    trainer, helper, host = await join(0), await join(1, is_helper=True), sim.add_host()
    await asyncio.gather(trainer.train(1), helper.help(1))
    await trainer.close()
    sim.partition([helper.host], [host])
    joining = asyncio.create_task(join(2, host=host))
    await asyncio.sleep(400)
    sim.heal()
    assert (await joining).step == 1


@pytest.mark.usefixtures("no_detours")
async def test_of_two_newcomers_that_cannot_meet_only_the_earlier_begins(sim, join):
    (await join(9)).host.crash()
    hosts = [sim.add_host(), sim.add_host()]
    sim.partition(hosts[:1], hosts[1:])
    earlier = asyncio.create_task(join(0, host=hosts[0]))
    await asyncio.sleep(10)
    later = asyncio.create_task(join(1, host=hosts[1]))
    await asyncio.sleep(400)
    assert (earlier.done(), later.done()) == (True, False)
    sim.heal()
    (await later).assert_equals(earlier.result())


@pytest.fixture(params=["its status", "its links"])
def at_version(request, sim, connect):
    async def at_version(offset):
        """A peer of another release, which is listed as ours are, and keeps no other record."""
        dht = await connect(sim.add_host())
        membership = Membership(dht, "run/run")
        name, version = ATTRIBUTE.split("/")
        membership.add_attribute(Attribute(f"{name}/{int(version) + offset}", max), b"")
        await membership.open(tasks := TaskOwner())
        if request.param == "its links":
            [protocol] = [each for each in dht.node.protocols if each.endswith("run%2Frun")]
            *prefix, version, run = protocol.split("/")
            await tasks.close()
            await membership._links.close()
            other = "/".join([*prefix, str(int(version) + offset), run])
            dht.node.add_handler(other, lambda _: asyncio.sleep(0))

    return at_version


@pytest.mark.parametrize(("offset", "who"), [(-1, "the run's other peers"), (1, "this peer")])
async def test_a_run_at_another_wire_version_says_who_must_upgrade(
    join, observe, at_version, offset, who
):
    await at_version(offset)
    helper = await join(is_helper=True)
    for attempt in join, observe, lambda: helper.help(1):
        with pytest.raises(MismatchError, match=f"another wire version.*upgrade peergrad on {who}"):
            await attempt()


async def test_a_peer_at_another_version_does_not_keep_a_newcomer_from_our_run(join, at_version):
    holder = await join(0)
    await at_version(-1)
    (await join(1)).assert_equals(holder)


async def test_a_peer_at_another_version_is_named_once_and_holds_no_step_up(
    sim, join, at_version, caplog
):
    holder = await join(0)
    await at_version(-1)
    began_at = sim.now
    await holder.train(3)
    assert sim.now - began_at == pytest.approx(3 * 1.6, abs=0.1)
    assert caplog.text.count("is at another wire version") == 1


async def test_an_observer_says_so_when_the_run_begins_later_at_another_version(
    observe, at_version, caplog
):
    await observe()
    await at_version(1)
    await asyncio.sleep(70)
    assert "upgrade peergrad on this peer" in caplog.text
