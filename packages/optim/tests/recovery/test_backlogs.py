"""Past rounds are kept only for peers that lack them, and on disk once they are large."""

import asyncio
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch

from peergrad.optim._local._updates import Round
from peergrad.optim._recovery import _spool
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._round_log import SpilledRound
from peergrad.optim._step._limits import StepLimits
from peergrad.utils import NetworkError

WIDTH = 2000
ROUND_BYTES = 40 * WIDTH + 4
# A snapshot then takes about as long as three of the donor's steps and their rounds.
SLOW = 2 * ROUND_BYTES


def options(**limits):
    recovery = RecoveryLimits(**{"memory_allowance_bytes": 0, "spare_bytes": 0} | limits)
    return {"width": WIDTH, "target_batch_size": 4, "limits": StepLimits(recovery=recovery)}


def log_of(peer):
    return [type(each) for each in peer.client.donor._log.rounds]


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path):
    """It has a weak reference to each temporary file."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    made, init = [], _spool._Segment.__init__
    monkeypatch.setattr(
        _spool._Segment, "__init__", lambda *args: init(*args) or made.append(weakref.ref(args[0]))
    )
    return made


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_healthy_swarm_keeps_no_round_and_writes_none(join, files, overlap):
    peers = [await join(overlap=overlap, min_peers=2, **options()) for _ in range(2)]
    await asyncio.wait([peer.train(3) for peer in peers], timeout=3)
    await asyncio.sleep(1)
    for peer in peers:  # With overlap, the model itself has yet to take the latest round.
        assert len(log_of(peer)) == peer.client.position.head.step - peer.step <= overlap
    assert peers[0].step == 3
    assert not files


async def test_rounds_wait_on_disk_for_a_paused_peer_and_no_longer(
    join, files, tmp_path, assert_one_state
):
    active, paused = peers = [await join(**options()) for _ in range(2)]
    await active.train(2)
    await asyncio.sleep(1)
    assert log_of(active) == [SpilledRound] * 2
    assert not list(tmp_path.iterdir())
    await paused.train(1)
    await asyncio.sleep(1)
    assert (paused.loads, paused.replays, log_of(active)) == (0, 2, [])
    assert [each() for each in files] == [None]
    assert_one_state(peers)


async def test_rounds_that_are_larger_than_a_snapshot_are_not_kept_for_it(join):
    active, paused = [await join(**options()) for _ in range(2)]
    await active.train(4)
    await asyncio.sleep(1)
    assert log_of(active) == []
    await paused.train(1)
    assert (paused.loads, paused.replays) == (1, 0)


@pytest.mark.parametrize(("seconds", "kept"), [(1, 2), (61, 0)])
async def test_a_peer_whose_link_has_dropped_counts_for_a_minute(join, seconds, kept):
    active, gone = [await join(**options()) for _ in range(2)]
    await asyncio.gather(active.train(1), gone.train(1))
    gone.host.crash()
    await active.train(2)
    await asyncio.sleep(seconds)
    await active.train(3)
    await asyncio.sleep(1)
    assert not active.client.view.reports
    assert len(log_of(active)) == kept


async def slow_join(sim, join, until, donor, **limits):
    """Returns its task, once the snapshot is on its way."""
    sent = donor.host.bytes_sent
    joining = asyncio.create_task(join(1, host=sim.add_host(bandwidth=SLOW), **options(**limits)))
    await until(lambda: donor.host.bytes_sent - sent > 20_000)
    return joining


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, True])
async def test_joiners_share_one_snapshot_and_replay_from_disk_a_round_at_a_time(
    sim, join, until, monkeypatch, assert_one_state, overlap
):
    reads, read = [], SpilledRound.read
    monkeypatch.setattr(SpilledRound, "read", lambda each: reads.append(each) or read(each))
    settings = options(max_logged_bytes=0) | {"overlap": overlap}
    donor = await join(0, **settings)
    await donor.train(1)
    sent = donor.host.bytes_sent
    first = asyncio.create_task(join(1, host=sim.add_host(bandwidth=SLOW), **settings))
    await until(lambda: donor.host.bytes_sent - sent > 20_000)
    await donor.train(6, seconds=0.01)
    await asyncio.sleep(0.1)
    assert log_of(donor) == [SpilledRound] * (5 + overlap)
    ahead = []

    def count_rounds_in_memory(peer):
        peer.inner.register_step_post_hook(lambda *_: ahead.append(len(reads) - len(ahead)))

    second = await join(2, prepare=count_rounds_in_memory, **settings)
    assert ahead == [1] * 5
    first = await first
    assert first.updates[0].history == second.updates[0].history == donor.updates[0].history
    assert_one_state([donor, first, second])
    await asyncio.sleep(1)
    await donor.take_batch(size=1)
    assert len(log_of(donor)) <= 2 * overlap


async def test_an_observer_never_gets_the_older_step_that_a_joiner_is_loading(
    sim, join, until, observe
):
    donor, tracker = await join(0, **options()), await observe()
    await donor.train(1)
    joining = await slow_join(sim, join, until, donor)
    await donor.train(3, seconds=0.01)
    await until(lambda: tracker.status().step == 3)
    assert (await tracker.download_checkpoint())["history"]["step"] == 3
    assert (await joining).step == 3


@pytest.fixture(params=["missing", "full", "past the limit"])
def no_disk(request, monkeypatch, tmp_path):
    """Returns limits."""
    if request.param == "missing":
        monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    elif request.param == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * ROUND_BYTES))
    return {"max_disk_bytes": ROUND_BYTES} if request.param == "past the limit" else {}


async def test_without_a_disk_only_the_backlog_is_lost(join, no_disk, caplog, assert_one_state):
    peers = [await join(**options(max_logged_bytes=0, **no_disk)) for _ in range(2)]
    active, paused = peers
    await active.train(2)
    await asyncio.sleep(1)
    assert log_of(active) == [Round] * 2
    await active.train(3)
    await paused.train(1)
    assert paused.loads == 1
    assert_one_state(peers)
    [line] = [each for each in caplog.messages if "few past rounds can be kept" in each]
    assert "set TMPDIR to a folder with room" in line


async def test_a_joiner_with_no_room_for_its_backlog_says_so(sim, join, until):
    donor = await join(0, **options())
    await donor.train(1)
    joining = await slow_join(sim, join, until, donor, max_disk_bytes=0, max_backlog_bytes=0)
    await donor.train(6, seconds=0.01)
    with pytest.raises(NetworkError, match=r"cannot catch up.* room for them: cannot write to"):
        await joining


@pytest.mark.large
async def test_a_joiner_that_large_rounds_outrun_says_so_within_minutes(sim, join, caplog):
    settings = options() | {"width": 25_000}  # A round has 1 MB, and takes the joiner 20 s.
    donor = await join(0, **settings)
    await donor.train(1)
    training, began_at = donor.train(1000, seconds=10), sim.now
    with pytest.raises(NetworkError, match="cannot catch up"):
        await join(1, host=sim.add_host(bandwidth=50_000), **settings)
    training.cancel()
    assert sim.now - began_at < 360
    assert "waits for the rounds that commit meanwhile" in caplog.text


@pytest.mark.large
async def test_a_joiner_outlasts_a_slow_spell_of_three_minutes(sim, join):
    settings = options() | {"width": 25_000}
    donor, host = await join(0, **settings), sim.add_host(bandwidth=50_000)
    await donor.train(1)
    training = donor.train(1000, seconds=10)
    asyncio.get_running_loop().call_later(180, setattr, host, "bandwidth", 300_000)
    assert (await join(1, host=host, **settings)).step > 18
    training.cancel()


async def test_a_backlog_that_is_damaged_on_disk_is_never_applied(
    sim, join, until, monkeypatch, caplog, assert_one_state
):
    def damage(tree):
        found = read(tree)
        found[4][0].view(-1)[0] += 1
        return found

    read = _spool.SpooledTree.read
    monkeypatch.setattr(_spool.SpooledTree, "read", damage)
    donor = await join(0, **options())
    await donor.train(1)
    joining = await slow_join(sim, join, until, donor)
    await donor.train(3, seconds=0.01)
    assert_one_state([donor, await joining])
    assert "the rounds that this peer has collected are lost" in caplog.text


def test_trees_of_any_layout_come_back_whole_and_by_range(monkeypatch):
    monkeypatch.setattr(_spool, "PIECE_BYTES", 50)
    values, spool = torch.randn(1, 7, 9), _spool.Spool(2**20)
    tree = {"strided": values.mT, "others": [torch.tensor(1), torch.ones(0), values.bfloat16(), 3]}
    for each in [spool.write(tree) for _ in range(2)]:
        torch.testing.assert_close(each.read(), tree, rtol=0, atol=0)
        assert each.open()["strided"].read(5, 77) == values.mT.numpy().tobytes()[5:77]
