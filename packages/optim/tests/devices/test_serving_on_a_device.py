"""Donors and joiners whose models are on an accelerator."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from peergrad.averaging import Device
from peergrad.optim import DiLoCo, Helper, ProgressTracker
from peergrad.optim._recovery import _pieces
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._step._limits import StepLimits
from tools.devices import BusMeter

pytestmark = pytest.mark.devices

BALLAST = 2**20
BALLAST_BYTES = 4 * BALLAST


@pytest.fixture
def pieces(monkeypatch):
    """It has the bytes of each piece that a donor has read of its frozen weights."""
    sizes, copy = [], _pieces.copy_to_host
    monkeypatch.setattr(_pieces, "copy_to_host", lambda x: sizes.append(x[0].nbytes) or copy(x))
    return sizes


async def test_frozen_weights_that_both_have_never_cross_the_bus(join, device):
    donor = await join(0, device=device, ballast=BALLAST)
    await donor.train(1)
    with BusMeter() as meter:
        late = await join(0, device=device, ballast=BALLAST)
    # The joiner's script has moved its own there.
    assert 0 < max(meter.to_host, meter.to_device - BALLAST_BYTES) < BALLAST_BYTES / 50
    late.assert_equals(donor)


async def test_those_that_a_joiner_lacks_leave_a_chunk_at_a_time(join, device, pieces):
    donor = await join(0, device=device, ballast=BALLAST)
    await donor.train(1)
    with BusMeter() as meter:
        late = await join(1, ballast=BALLAST)
    late.assert_equals(donor)
    # They are read once for their hashes, and once to be sent.
    assert meter.to_host == pytest.approx(2 * BALLAST_BYTES, rel=0.02)
    assert max(pieces) <= BALLAST_BYTES / 100


def test_a_snapshot_waits_for_the_stream_that_the_step_was_taken_on(learner, wrap, device):
    """Nothing else waits for the outer step of DiLoCo, which moves only the anchors."""
    if not (place := Device.of(device)).has_streams:
        pytest.skip("it has no streams")
    ours = learner(0, device=device, ballast=2**10)
    opt, stream = wrap(ours, strategy=DiLoCo(inner_steps=2)), type(place.stream)(device)
    stream.wait_stream(place.stream)
    with place.using(stream), ProgressTracker(wrap.connect(), "run") as tracker:
        ours.train(opt, 2)
        served = tracker.download_checkpoint()
        saved = opt.state_dict()
        assert served["history"] == saved["history"]
        for key in "weights", "strategy":
            torch.testing.assert_close(served[key], saved[key], rtol=0, atol=0, check_device=False)


def help_until(helper, step):
    while helper.global_step < step:
        helper.step()


def test_a_donor_whose_device_allows_one_thread_serves_frozen_weights(
    learner, wrap, device, standin
):
    with standin.having(only_thread=threading.current_thread()), ThreadPoolExecutor(1) as thread:
        ours, theirs = learner(0, device=device, ballast=2**16), learner(1, ballast=2**16)
        opt = wrap(ours, min_peers=2)
        helping = thread.submit(help_until, wrap(theirs, wrapper=Helper), 1)
        ours.train(opt, 1)
        helping.result()
        assert torch.equal(ours.model.ballast.cpu(), theirs.model.ballast)


@pytest.mark.parametrize("seed", [0, 1], ids=["with the frozen weights", "without"])
def test_a_joiner_whose_device_allows_one_thread_loads(learner, wrap, device, standin, seed):
    theirs = learner(0, ballast=2**16)
    theirs.train(wrap(theirs), 2)
    with standin.having(only_thread=threading.current_thread()):
        ours = learner(seed, device=device, ballast=2**16)
        assert wrap(ours).global_step == 2
        ours.assert_equals(theirs)


async def test_such_a_donor_writes_a_little_in_each_step_and_says_if_it_cannot(
    join, device, standin, monkeypatch, tmp_path, caplog, pieces
):
    def with_more(peer):
        peer.model.more = torch.nn.Parameter(peer.model.ballast + 1, requires_grad=False)

    async def take_batch():
        before = len(pieces)
        await donor.take_batch(size=1, seconds=1)
        written.append(len(pieces) - before)

    monkeypatch.setenv("TMPDIR", str(tmp_path / "later"))
    limits, written = StepLimits(recovery=RecoveryLimits(spooled_bytes_per_call=1)), []
    options = {"ballast": 2**10, "prepare": with_more, "limits": limits}
    with standin.having(only_thread=threading.current_thread()):
        donor = await join(0, device=device, **options)
        joining = asyncio.create_task(join(1, **options))
        for _ in range(10):
            await take_batch()
        assert "cannot give its state yet" in caplog.text
        assert "set TMPDIR to a folder with room" in caplog.text
        (tmp_path / "later").mkdir()
        for _ in range(6):
            await take_batch()
        (await joining).assert_equals(donor)
    assert list(filter(None, written)) == [1, 1]


async def test_such_a_donor_gives_up_its_file_when_it_closes(join, device, standin):
    with standin.having(only_thread=threading.current_thread()):
        donor = await join(0, device=device, ballast=2**10)
        joining = asyncio.create_task(join(1, ballast=2**10))
        while not joining.done():
            await donor.take_batch(size=1, seconds=1)
        [file] = donor.client._spool._segments
        await donor.close()
    assert file() is None


async def behind_by_a_snapshot(join, device):
    options = {"width": 2000, "target_batch_size": 4}
    options["limits"] = StepLimits(recovery=RecoveryLimits(max_logged_rounds=0))
    donor, peer = await join(0, **options), await join(0, device=device, **options)
    await asyncio.gather(donor.train(1), peer.train(1))
    await donor.train(3)
    await asyncio.sleep(1)
    gc.collect()
    return donor, peer


async def test_a_load_takes_the_room_of_the_old_moments(join, device, standin):
    donor, peer = await behind_by_a_snapshot(join, device)
    standin.Memory.peak = before = standin.Memory.used
    await peer.drive(peer.driver.step(None))
    # Fingerprints take a temporary as large as the largest tensor, and two moments would take more.
    assert standin.Memory.peak - before < 1.5 * sum(e.nbytes for e in peer.model.parameters())
    peer.assert_equals(donor)


async def test_a_load_that_runs_out_of_memory_says_so_and_is_never_served(
    join, device, standin, assert_one_state
):
    donor, peer = await behind_by_a_snapshot(join, device)
    standin.Memory.limit = 1
    with pytest.raises(torch.OutOfMemoryError):
        await peer.drive(peer.driver.step(None))
    standin.Memory.limit = None
    await asyncio.sleep(1)
    assert peer.history not in [each.history for each in donor.updates]
    assert await peer.client.donor.provide("snapshot") is None
    await peer.drive(peer.driver.step(None))
    assert_one_state([donor, peer])


async def test_a_donor_with_no_room_for_a_snapshot_declines_and_says_why(
    join, device, standin, caplog
):
    donor = await join(0, device=device, ballast=2**10)
    await donor.train(1)
    standin.Memory.limit = 1
    joining = asyncio.create_task(join(1, ballast=2**10))
    await asyncio.sleep(10)
    assert "since it has too little memory to read its state" in caplog.text
    standin.Memory.limit = None
    (await joining).assert_equals(donor)
