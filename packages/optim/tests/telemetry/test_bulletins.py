"""What peers publish, and what an observer gets of it."""

import asyncio
import math
import queue

import pytest
import torch

from peergrad.optim import Helper, ProgressTracker
from peergrad.optim._telemetry import _publisher
from peergrad.optim._telemetry import _wire_pb2 as wire
from peergrad.optim._telemetry._bulletin import sign, verify
from peergrad.p2p import Identity
from peergrad.utils import ProtocolError, UsageError


def latest(bulletins):
    return {each.peer_id: each for each in bulletins}


async def test_an_observer_gets_each_peers_account_of_each_round_once(join, observe):
    bulletins = []
    fast, slow = await join(name="fast"), await join()
    await observe(on_bulletin=bulletins.append)
    await asyncio.gather(fast.train(5, seconds=0.01), slow.train(5, seconds=0.03))
    await asyncio.sleep(1)
    for peer, name in (fast, "fast"), (slow, None):
        reports = [one for each in bulletins if each.peer_id == peer.id for one in each.rounds]
        assert [each.step for each in reports] == [1, 2, 3, 4, 5]
        for report, result in zip(reports, peer.rounds, strict=True):
            assert (report.id, report.contributors, report.excluded) == (result.id, 2, {})
            assert report.samples == sum(result.weights.values())
            assert report.own_samples == result.weights[peer.id]
            assert (report.seconds, report.bytes_sent) == (result.seconds, result.bytes_sent)
        last = latest(bulletins)[peer.id]
        assert (last.name, last.relayed_links) == (name, 0)
        assert last.contributed_samples == sum(each.own_samples for each in reports)


async def test_a_value_is_the_mean_at_the_latest_step_that_had_it(join, observe):
    bulletins, peer = [], await join()
    await observe(on_bulletin=bulletins.append)
    peer.driver.publish({"loss": 9.0, "accuracy": 0.5})
    await peer.train(1)
    for loss in 1.0, 2.0, 6.0:
        peer.driver.publish({"loss": loss})
    await asyncio.sleep(1)
    assert bulletins[-1].values == {"accuracy": 0.5, "loss": 3.0}
    peer.driver.publish({"loss": math.nan})
    await asyncio.sleep(1)
    assert math.isnan(bulletins[-1].values["loss"])
    count = len(bulletins)
    await asyncio.sleep(10)
    assert len(bulletins) == count


async def test_publishing_often_sends_little_and_the_last_word_arrives(join, observe):
    bulletins, peer = [], await join()
    await observe(on_bulletin=bulletins.append)
    for count in range(1001):
        await asyncio.sleep(0.002)
        peer.driver.publish({"count": count})
    await peer.dht.node.close()
    await asyncio.sleep(1)
    assert len(bulletins) <= 6
    assert bulletins[-1].values == {"count": 500}


async def test_a_bulletin_counts_the_links_that_a_relay_carries(sim, join, observe):
    bulletins, public = [], await join()
    hidden = [await join(host=sim.add_host(behind_nat=True, keeps_ports=False)) for _ in range(2)]
    await observe(on_bulletin=bulletins.append)
    await asyncio.sleep(30)
    assert [latest(bulletins)[each.id].relayed_links for each in [public, *hidden]] == [0, 1, 1]


async def test_a_bulletin_with_anothers_signature_is_ignored(join, observe, caplog, monkeypatch):
    bulletins, honest, forger = [], await join(), await join()

    def forge(bulletin, identity, run_id):
        return sign(bulletin, honest.dht.node.identity, run_id)

    monkeypatch.setattr(_publisher, "sign", forge)
    observer = await observe(on_bulletin=bulletins.append)
    await asyncio.sleep(10)
    assert latest(bulletins).keys() == {honest.id}
    assert caplog.messages == [f"the bulletins of {forger.id} are ignored: its signature is wrong"]
    assert len(observer.status().peers) == 2


@pytest.mark.parametrize(
    ("bulletin", "run_id", "cause"),
    [
        ({}, "another run", "signature"),
        ({"name": "a\nb"}, "run", "its name must be"),
        ({"values": {str(each): 0 for each in range(33)}}, "run", "too many"),
        ({"values": {"": 0}}, "run", "a value's name"),
        ({"rounds": [{"id": "a", "seconds": {"exchange": math.nan}}]}, "run", "times"),
        ({"rounds": [{"id": "a", "excluded": {"nobody": ""}}]}, "run", "peer id"),
    ],
)
def test_an_unsound_bulletin_is_refused(bulletin, run_id, cause):
    identity = Identity()
    with pytest.raises(ProtocolError, match=cause):
        verify(sign(wire.Bulletin(**bulletin), identity, run_id), identity.peer_id, "run")


async def test_a_callback_may_be_an_object_that_is_empty_at_first(join, observe):
    class Inbox(list):
        __call__ = list.append

    peer, inbox = await join(), Inbox()
    await observe(on_bulletin=inbox)
    await asyncio.sleep(1)
    assert latest(inbox).keys() == {peer.id}


async def test_a_peer_that_leaves_and_returns_on_one_node_is_followed_again(join, observe, caplog):
    bulletins, peer = [], await join(name="before")
    await observe(on_bulletin=bulletins.append)
    await asyncio.sleep(1)
    await peer.close()
    options = {"name": "after", "strategy": peer.local.config.strategy, "limits": None}
    await peer.host.spawn(peer.start(peer.host, peer.dht, **options))
    await asyncio.sleep(5)
    assert ([each.name for each in bulletins], caplog.messages) == (["before", "after"], [])


@pytest.mark.logs_errors
async def test_a_callback_that_fails_still_gets_the_next(join, observe, caplog):
    peer = await join()
    await observe(on_bulletin=lambda each: 1 / len(each.values) and each.values["absent"])
    await asyncio.sleep(1)
    peer.driver.publish({"loss": 1.0})
    await asyncio.sleep(1)
    assert [each.exc_info[0] for each in caplog.records] == [ZeroDivisionError, KeyError]


@pytest.mark.parametrize("options", [{}, {"wrapper": Helper}], ids=["Optimizer", "Helper"])
def test_publish_takes_numbers_and_tensors_and_names_a_mistake(learner, wrap, options):
    wrap(learner())
    opt, bulletins = wrap(learner(), name="Zoë's <b>", **options), queue.Queue()
    opt.publish(loss=torch.ones(1, requires_grad=True) * 2, **{"eval/size": 3, "self": 4.0})
    for values, cause in [
        ({"fine": 1, "loss": "2"}, "loss must be a number"),
        ({"loss": torch.ones(2)}, "loss must be a number or a tensor of one"),
        ({"loss": 10**400}, "loss is too large"),
        ({"": 1}, "a value's name must be"),
        ({str(each): 1 for each in range(30)}, "at most 32 names"),
    ]:
        with pytest.raises(UsageError, match=cause):
            opt.publish(**values)
    with ProgressTracker(wrap.connect(), "run", on_bulletin=bulletins.put):
        named = next(each for each in iter(bulletins.get, None) if each.name)
    assert (named.name, named.values) == ("Zoë's <b>", {"loss": 2, "eval/size": 3, "self": 4})
    with pytest.raises(UsageError, match="name must be a printable string"):
        wrap(learner(), name="", **options)


class AsyncInbox:
    async def __call__(self, bulletin):
        raise AssertionError


@pytest.mark.parametrize(
    ("callback", "cause"),
    [([], "a function"), (asyncio.sleep, "a plain function"), (AsyncInbox(), "a plain function")],
)
async def test_a_callback_that_would_never_run_is_refused(observe, callback, cause):
    with pytest.raises(UsageError, match=f"on_bulletin must be {cause}"):
        await observe(on_bulletin=callback)
