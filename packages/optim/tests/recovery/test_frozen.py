"""Frozen weights travel apart from a snapshot, and only to a peer that lacks them."""

import asyncio

import pytest
import torch

from peergrad.averaging import NoStateError

BALLAST = 2**16
BALLAST_BYTES = 4 * BALLAST


def with_a_second(peer):
    """It is equal on all peers, and not contiguous."""
    values = torch.arange(float(BALLAST)).view(256, -1).T
    peer.model.second = torch.nn.Parameter(values, requires_grad=False)


@pytest.mark.parametrize("is_strided", [False, True])
async def test_only_those_that_differ_travel(join, is_strided):
    def prepare(peer):
        with_a_second(peer)
        peer.model.get_parameter("second" if is_strided else "ballast").add_(len(peers))

    peers = []
    peers.append(donor := await join(0, ballast=BALLAST, prepare=prepare))
    await donor.train(1)
    sent = donor.host.bytes_sent
    (await join(0, ballast=BALLAST, prepare=prepare)).assert_equals(donor)
    assert 1 < (donor.host.bytes_sent - sent) / BALLAST_BYTES < 1.2


async def test_one_that_is_edited_while_its_peer_joins_is_fetched_after_all(sim, join, until):
    donor, ours = await join(0, ballast=BALLAST), []
    await donor.train(1)
    joining = asyncio.create_task(join(0, ballast=BALLAST, prepare=ours.append))
    await until(lambda: ours and hasattr(ours[0], "local"), every=0.001)
    ours[0].model.ballast[-1] += 1
    (await joining).assert_equals(donor)


async def test_an_observer_downloads_them_once_and_each_checkpoint_has_its_own(join, observe):
    donor, tracker, traffic = await join(0, ballast=BALLAST), await observe(), []
    for step in 1, 2, 3:
        await donor.train(step)
        sent = donor.host.bytes_sent
        await asyncio.sleep(0.1)
        checkpoint = await tracker.download_checkpoint()
        traffic.append(round((donor.host.bytes_sent - sent) / BALLAST_BYTES))
        assert checkpoint["state_digest"] == donor.peer.state_dict()["state_digest"]
        checkpoint["weights"]["ballast"].zero_()
    assert traffic == [1, 0, 0]


async def test_an_observer_with_no_disk_downloads_them_each_time(
    join, observe, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    donor, tracker = await join(0, ballast=BALLAST), await observe()
    for _ in range(2):
        checkpoint = await tracker.download_checkpoint()
        assert torch.equal(checkpoint["weights"]["ballast"], donor.model.ballast)
    assert caplog.text.count("each checkpoint must download the frozen weights") == 1


async def test_they_count_toward_an_observers_limit(join, observe):
    await join(0, ballast=BALLAST)
    with pytest.raises(NoStateError, match=f"and the limit is {BALLAST_BYTES:,}"):
        await (await observe()).download_checkpoint(max_bytes=BALLAST_BYTES)


async def test_weights_that_are_frozen_only_between_steps_are_in_the_snapshot(sim, join):
    """A GAN freezes its critic for the generator's turn."""

    async def train_in_turns():
        while True:
            donor.model.requires_grad_(True)
            await donor.take_batch(seconds=0)
            donor.model.requires_grad_(False).zero_grad()
            await asyncio.sleep(0.5)

    donor = await join(0, target_batch_size=4)
    training = donor.host.spawn(train_in_turns())
    joiner = await asyncio.wait_for(join(1, target_batch_size=4, host=sim.add_host(delay=0.2)), 20)
    training.cancel()
    assert joiner.step > 0


@pytest.mark.large
async def test_joiners_do_not_keep_a_snapshot_alive_whose_frozen_weights_are_gone(sim, join, until):
    async def begin_to_join(seed):
        sent, host = donor.host.bytes_sent, sim.add_host(bandwidth=20_000)
        task = asyncio.create_task(join(seed, host=host, **options))
        await until(lambda: donor.host.bytes_sent - sent > 100_000)
        return task

    def on_step(peer):
        if peer.step == 2:
            peer.model.ballast.neg_()

    options = {"width": 2000, "ballast": 5, "target_batch_size": 4, "on_step": on_step}
    donor = await join(0, **options)
    await donor.train(1)
    joining = [await begin_to_join(seed) for seed in (1, 2)]
    await donor.train(2)
    for joiner in await asyncio.wait_for(asyncio.gather(*joining), 120):
        joiner.assert_equals(donor)
