"""A joiner, a checkpoint or an export gets what the step left, whatever the model holds by then."""

import asyncio
import copy

import pytest
import torch

from peergrad.averaging import DeclinedError
from peergrad.optim import DiLoCo
from peergrad.optim._edits import _watch
from peergrad.utils import UsageError

BALLAST = 2**20


def swap(tensor, other):
    tensor.data, other.data = other.data, tensor.data


def weights_of(peer):
    return copy.deepcopy(peer.peer.state_dict()["weights"])


@pytest.mark.large_after_first
@pytest.mark.parametrize("name", ["0.weight", "ballast"])
async def test_a_joiner_waits_out_a_swap_and_says_why(join, caplog, name):
    donor = await join(0, ballast=BALLAST)
    await donor.train(3)
    weight, agreed = donor.model.get_parameter(name), weights_of(donor)
    other = weight.detach().clone()
    other.view(-1)[-1] += 1
    swap(weight, other)
    joining = asyncio.create_task(join(1, ballast=BALLAST))
    await asyncio.sleep(100)  # A donor that had failed so often would be ignored by now.
    assert not joining.done()
    assert caplog.text.count(f"cannot give its state yet, since {name} changed outside") == 4
    with pytest.raises(UsageError, match=f"since {name} changed outside step"):
        donor.peer.state_dict()
    swap(weight, other)
    torch.testing.assert_close(weights_of(await joining), agreed, rtol=0, atol=0)


@pytest.mark.large
async def test_a_joiner_asks_another_donor(join, caplog):
    *edited, sound = peers = [await join(0) for _ in range(6)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    for peer in edited:
        peer.model[0].bias.data.add_(1)
    (await join(1)).assert_equals(sound)
    assert "waits" not in caplog.text


async def test_a_donor_that_is_edited_whenever_it_is_asked_serves_inside_step(join):
    donor = await join(0)
    weight, ema, at_step = donor.model[0].weight, torch.zeros(16, 8), {}

    async def train_and_validate():
        while True:
            await donor.take_batch(seconds=0)
            at_step[donor.step] = weights_of(donor)
            swap(weight, ema)
            await asyncio.sleep(2)
            swap(weight, ema)

    training = donor.host.spawn(train_and_validate())
    await asyncio.sleep(41)
    late = await join(1)
    training.cancel()
    assert late.step > 0
    torch.testing.assert_close(weights_of(late), at_step[late.step], rtol=0, atol=0)


async def test_an_edit_during_an_upload_never_reaches_the_joiner(sim, join, until):
    donor = await join(0, ballast=BALLAST)
    await donor.train(2)
    agreed, sent = weights_of(donor), donor.host.bytes_sent
    joining = asyncio.create_task(join(1, ballast=BALLAST, host=sim.add_host(bandwidth=1e6)))
    await until(lambda: donor.host.bytes_sent - sent > 100_000)
    donor.model.ballast.data.neg_()
    await asyncio.sleep(60)
    assert not joining.done()
    donor.model.ballast.data.neg_()
    torch.testing.assert_close(weights_of(await joining), agreed, rtol=0, atol=0)


async def test_an_edit_just_before_the_donor_hashes_its_snapshot_is_found(join):
    donor = await join(0, ballast=BALLAST)
    await donor.train(2)
    agreed, take = weights_of(donor), donor.local.source.snapshot

    def take_and_edit(**options):
        snapshot = take(**options)
        donor.model.ballast.data.neg_()
        return snapshot

    donor.local.source.snapshot = take_and_edit
    joining = asyncio.create_task(join(1, ballast=BALLAST))
    await asyncio.sleep(10)
    assert not joining.done()
    donor.local.source.snapshot = take
    donor.model.ballast.data.neg_()
    torch.testing.assert_close(weights_of(await joining), agreed, rtol=0, atol=0)


async def test_a_monitors_checkpoint_waits_too(join, observe, caplog):
    donor = await join(0)
    await donor.train(2)
    agreed, tracker = weights_of(donor), await observe()
    donor.model[0].weight.data.neg_()
    downloading = asyncio.create_task(tracker.download_checkpoint())
    await asyncio.sleep(10)
    assert "0.weight changed outside step()" in caplog.text
    donor.model[0].weight.data.neg_()
    torch.testing.assert_close((await downloading)["weights"], agreed, rtol=0, atol=0)


async def test_under_local_steps_the_anchors_are_served_and_an_edit_is_progress(join):
    strategy = DiLoCo(inner_steps=4, outer_lr=1, outer_momentum=0)
    donor = await join(0, strategy=strategy)
    agreed = weights_of(donor)
    donor.model[2].bias.data.add_(100)
    late = await join(1, strategy=strategy)
    torch.testing.assert_close(weights_of(late), agreed, rtol=0, atol=0)
    await asyncio.gather(donor.train(1), late.train(1))
    assert 30 < weights_of(late)["2.bias"] < 70


async def test_weights_that_are_edited_at_every_step_can_still_be_saved_and_served(join):
    donor = await join(0)
    while donor.step < 3:
        donor.model[0].weight.data.mul_(0.99)
        await donor.take_batch()
    agreed = weights_of(donor)
    donor.model[0].weight.data.mul_(0.99)
    own = donor.model[0].weight.detach().clone()
    for peer in donor, await join(1):
        torch.testing.assert_close(weights_of(peer), agreed, rtol=0, atol=0)
    with donor.local.agreed_model.hold():
        assert torch.equal(donor.model[0].weight, agreed["0.weight"])
    assert torch.equal(donor.model[0].weight, own)


@pytest.mark.large
async def test_with_overlap_an_edit_is_not_served_before_its_vote(join):
    def clamp(peer):
        peer.model[0].weight.data.clamp_(-0.05, 0.05)

    async def train(peer, until):
        while peer.step < until:
            await peer.take_batch()
            clamp(peer)

    sick, sound = peers = [await join(0, overlap=True) for _ in range(2)]
    other = await join(0, overlap=True)
    await asyncio.gather(*(train(peer, 5) for peer in [*peers, other]))
    sick.model[0].weight.data.fill_(0.04)
    await asyncio.gather(*(train(peer, 6) for peer in [*peers, other]))
    histories = [peer.peer.state_dict()["history"] for peer in (sick, sound, other)]
    assert histories[0] != histories[1] == histories[2]
    await asyncio.sleep(5)
    with pytest.raises(DeclinedError, match=r"yet to accept an edit of 0\.weight"):
        sick.local.source.snapshot()
    late = await join(1, overlap=True)  # The others are idle, and their round has committed.
    torch.testing.assert_close(weights_of(late), weights_of(sound), rtol=0, atol=0)


async def test_what_a_loop_switches_between_two_calls_is_served_as_it_was_in_them(join):
    def with_mode(peer):
        peer.inner.param_groups[0]["train_mode"] = True

    donor = await join(0, prepare=with_mode)
    await donor.train(1)
    donor.model.requires_grad_(False)
    donor.inner.param_groups[0]["train_mode"] = False
    late, saved = await join(1, prepare=with_mode), donor.peer.state_dict()
    assert all(each.requires_grad for each in late.model.parameters())
    assert late.inner.param_groups[0]["train_mode"] is True
    assert (saved["requires_grad"], saved["optimizer"]["param_groups"][0]["train_mode"]) == (
        {},
        True,
    )


async def test_a_step_that_needs_the_joiner_does_not_wait_for_it_in_vain(join, assert_one_state):
    """So it is when a script loads its pretrained weights only after it has wrapped them."""
    first = await join(0, min_peers=2)
    first.model[2].bias.data.fill_(50)
    training = first.train(3)
    second = await join(1, min_peers=2)
    await asyncio.gather(training, second.train(3))
    assert_one_state([first, second])
    assert second.model[2].bias > 49


def test_an_export_refuses_edited_weights(learner, wrap):
    alone = learner()
    alone.train(opt := wrap(alone), 1)
    alone.model[0].weight.data.neg_()
    with pytest.raises(UsageError, match=r"0\.weight changed outside step"), opt.agreed_weights():
        pass


async def test_fingerprints_cost_two_passes_a_step_and_one_slice_of_the_frozen(join, monkeypatch):
    alone, passes, take = await join(0, ballast=BALLAST), [], _watch.fingerprints

    def count(tensors, **options):
        passes.extend((name, len(each)) for name, each in take(tensors, **options).items())
        return take(tensors, **options)

    monkeypatch.setattr(_watch, "fingerprints", count)
    await alone.train(3)
    assert passes.count(("0.weight", 8)) == 6
    assert [size for name, size in passes if name == "ballast"] == [BALLAST * 4 // 2**12 // 16] * 3
