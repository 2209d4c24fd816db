"""A download chooses a state and fetches it quickly, on the simulated network."""

import asyncio

import pytest
import torch

from peergrad.averaging import (
    AsyncStateTransfer,
    NoStateError,
    SharedState,
    TensorSource,
)
from peergrad.averaging._transfer._manifest import (
    MAX_CHUNK_BYTES,
    MIN_CHUNK_BYTES,
    chunk_bytes_for,
)
from peergrad.averaging._transfer._messages import (
    MAX_OWED_CHUNKS,
)
from peergrad.averaging._transfer._server import HashedState
from peergrad.dht import AsyncDHT
from peergrad.utils import (
    ProtocolError,
)

from .donors import (
    LIMITS,
    MB,
    NAME,
    ROUND_TRIP,
    Donor,
    Joiner,
    assert_same,
    given_by,
    noise,
    shared,
)


async def test_a_state_of_every_kind_of_value_arrives_as_a_copy(sim):
    tensors = [
        noise(400_000).reshape(100, -1).T,
        torch.ones(3, requires_grad=True),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([True, False]),
        torch.empty(0, 4),
        *torch.arange(2 * MAX_OWED_CHUNKS),
    ]
    offer = SharedState(state={"all": tensors, 3: (None, "text", b"raw", [0.5])}, version=7)
    joiner = await Joiner.start(sim)
    donor = await joiner.add(offer)

    got = await joiner.download([donor], request={"step": (7,)})

    assert_same(got, offer)
    assert got.state["all"][1].data_ptr() != tensors[1].data_ptr()
    assert got.donors == {donor.node.peer_id: sum(each.nbytes for each in tensors)}
    assert donor.requests == [{"step": (7,)}]


async def test_a_state_needs_no_tensors(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(SharedState(state=None))
    got = await joiner.download([donor])
    assert (got.state, got.donors) == (None, {donor.node.peer_id: 0})


async def test_a_dht_finds_the_donor(sim):
    seed = await AsyncDHT(node=await sim.add_host().start_node()).start()
    ours, theirs = [
        await AsyncDHT(node=await sim.add_host().start_node(seed.addresses)).start() for _ in "ab"
    ]
    donor = Donor(sim.hosts[2], theirs.node, shared(100))
    await AsyncStateTransfer(theirs, NAME, provide=donor.provide).start()
    async with AsyncStateTransfer(ours, NAME) as transfer:
        assert_same(await transfer.download([ours.peer_id, theirs.peer_id]), donor.offer)


async def test_a_download_fills_a_lossy_path(sim):
    joiner, offer = await Joiner.start(sim, loss=0.02), shared(30 * MB)
    donor = await joiner.add(offer, bandwidth=2 * MB)

    got, seconds = await joiner.timed([donor])

    assert_same(got, offer)
    assert seconds < 1.5 * 15  # One connection would take 95 s, and the link needs 15 s.


async def test_four_donors_give_at_once_and_each_as_fast_as_it_can(sim):
    joiner, offer = await Joiner.start(sim), shared(20 * MB)
    donors = [await joiner.add(offer, bandwidth=rate * MB) for rate in (1, 2, 3, 4, 100)]

    got, seconds = await joiner.timed(donors)

    assert_same(got, offer)
    shares = [given_by(donor, got) / MB for donor in donors]
    assert shares == pytest.approx([2, 4, 6, 8, 0], abs=0.5)
    assert seconds < 2.4
    assert donors[4].requests == []
    assert sum(donor.host.bytes_sent for donor in donors) < 21 * MB


@pytest.mark.parametrize("background", [False, True])
async def test_a_long_fast_link_is_kept_full(sim, background):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(40 * MB), bandwidth=20 * MB)
    donor.host.delay = 0.04
    _, seconds = await joiner.timed([donor], background=background)
    assert seconds < 2 + 12 * 0.1


async def test_a_small_state_takes_one_round_trip_and_hardly_waits_for_a_slow_donor(sim):
    joiner, offer = await Joiner.start(sim), shared(100_000)
    slow, fast = await joiner.add(offer, seconds=5), await joiner.add(offer, bandwidth=100 * MB)
    await joiner.download([fast])  # The first stream on a connection also agrees on the protocol.

    for donors, patience in ([fast], 0), ([slow, fast], LIMITS.min_patience_seconds):
        got, seconds = await joiner.timed(donors)
        assert_same(got, offer)
        assert seconds < 1.1 * ROUND_TRIP + patience


async def test_provide_may_take_two_minutes(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(), seconds=119.9)
    assert_same(await joiner.download([donor]), donor.offer)
    assert len(donor.requests) == 1


async def test_a_state_is_hashed_once_for_all_its_downloads(sim, monkeypatch):
    taken, take = [], HashedState.of
    monkeypatch.setattr(HashedState, "of", lambda state, c: taken.append(state) or take(state, c))
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100))
    await asyncio.gather(joiner.download([donor]), joiner.download([donor]))
    await joiner.download([donor])
    assert taken == [donor.offer]


def test_chunks_grow_with_the_state_within_bounds():
    sizes = [chunk_bytes_for(size) for size in (0, MB, 50 * MB, 400 * MB, 2**40)]
    assert sizes == [MIN_CHUNK_BYTES, MIN_CHUNK_BYTES, 2**18, MAX_CHUNK_BYTES, MAX_CHUNK_BYTES]


@pytest.mark.parametrize("size", [1000, 2 * MB])
async def test_the_highest_version_wins_and_then_the_most_donors(sim, size):
    joiner = await Joiner.start(sim)
    old, rare, common = (shared(size, seed=n, version=min(n, 1)) for n in range(3))
    olds = [await joiner.add(old) for _ in range(3)]
    lone = await joiner.add(rare, seconds=0.01)
    commons = [await joiner.add(common, seconds=0.02) for _ in range(2)]
    await joiner.download(commons)  # So that no first stream costs them a round trip more.

    assert_same(await joiner.download([*olds, lone]), rare)
    assert_same(await joiner.download([olds[0], lone, *commons]), common)


async def test_a_slow_answer_holds_the_start_up_only_briefly_and_still_joins_in(sim):
    joiner, offer = await Joiner.start(sim), shared(4 * MB)
    donors = [await joiner.add(offer, seconds=seconds) for seconds in (0, 2, 100)]
    began, chosen_at = sim.now, []

    got = await joiner.download(
        donors, background=True, on_outline=lambda *_: chosen_at.append(sim.now - began)
    )

    assert chosen_at == [pytest.approx(LIMITS.max_patience_seconds + 2 * ROUND_TRIP, abs=0.02)]
    assert given_by(donors[1], got) > MB


async def test_on_progress_counts_from_what_is_reused_up_to_the_whole(sim):
    joiner, seen = await Joiner.start(sim, bandwidth=MB), []
    tensors = [noise(MB), noise(2 * MB, seed=1)]
    donor = await joiner.add(SharedState(state=tensors))
    await joiner.download([donor], reuse=tensors[:1], on_progress=lambda *at: seen.append(at))
    assert (seen[0], seen[-1]) == ((MB, 3 * MB), (3 * MB, 3 * MB))
    assert seen == sorted(seen)
    assert len(set(seen)) > 4


async def test_on_outline_sees_meta_tensors_and_can_turn_a_state_down(sim):
    joiner, seen = await Joiner.start(sim), []
    newer, older = await joiner.add(shared(MB, version=2)), await joiner.add(shared(version=1))

    def check(state, version):
        seen.append((state["weights"].device.type, state["weights"].nbytes, version))
        if version == 2:
            raise ProtocolError("its model is too small")

    assert_same(await joiner.download([newer, older], on_outline=check), older.offer)
    assert seen == [("meta", MB, 2), ("meta", 2 * MB, 1)]
    with pytest.raises(NoStateError, match="its model is too small"):
        await joiner.download([newer], on_outline=check)
    with pytest.raises(KeyError, match="bias"):
        await joiner.download([newer, older], on_outline=lambda state, _: state["bias"])


async def test_local_chunks_that_match_are_not_fetched(sim):
    frozen, tuned, other = (noise(400_000, seed).reshape(100, -1) for seed in range(3))
    offer = SharedState(state=[frozen, tuned, other, other, other, other])
    stale = tuned.clone()
    stale[0, 0] += 1
    strided = frozen.T.contiguous().T.requires_grad_()
    reuse = [strided, stale, other.T, other.to("meta"), None]
    before = [each.clone() for each in reuse[:3]]
    joiner = await Joiner.start(sim)
    donor = await joiner.add(offer)

    got = await joiner.download([donor], reuse=reuse)

    assert_same(got, offer)
    assert given_by(donor, got) == MIN_CHUNK_BYTES + 4 * other.nbytes
    assert donor.host.bytes_sent < given_by(donor, got) + 20_000
    assert all(map(torch.equal, reuse, before))


async def test_a_small_state_that_is_all_reused_does_not_travel(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100_000))
    local = noise(100_000)
    got = await joiner.download([donor], reuse=[local])
    await asyncio.sleep(1)
    assert_same(got, donor.offer)
    assert got.state["weights"].data_ptr() != local.data_ptr()
    assert donor.host.bytes_sent < 5000


@pytest.mark.parametrize("on_progress", [None, lambda *_: None])
async def test_a_slow_download_says_what_its_caller_does_not_hear(sim, caplog, on_progress):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(MB), seconds=35, bandwidth=30_000)
    await joiner.download([donor], on_progress=on_progress)
    assert "it has not answered" in caplog.messages[0]
    assert ["it has sent" in each for each in caplog.messages[1:]] == (
        [] if on_progress else [True]
    )


class Stored(TensorSource):
    def __init__(self, tensor, reads_left=10**6):
        super().__init__(tensor.dtype, tensor.shape)
        self.data, self.reads_left, self.largest = tensor.numpy().tobytes(), reads_left, 0

    def read(self, start, stop):
        if not self.reads_left:
            raise OSError("the disk has failed")
        self.reads_left, self.largest = self.reads_left - 1, max(self.largest, stop - start)
        return memoryview(self.data[start:stop])


@pytest.mark.parametrize("codec", ["none", "int8"])
async def test_a_tensor_source_is_read_by_chunk_and_arrives_exact(sim, codec):
    joiner, values = await Joiner.start(sim, codec), noise(MB).view(500, -1)
    offer = SharedState(state=[torch.arange(3), source := Stored(values)])
    got = await joiner.download([await joiner.add(offer, codec=codec)])
    torch.testing.assert_close(got.state, [torch.arange(3), values], rtol=0, atol=0)
    assert source.largest == MIN_CHUNK_BYTES


async def test_a_donor_whose_tensor_source_fails_says_so_and_is_given_up(sim, caplog):
    joiner = await Joiner.start(sim)
    offer = SharedState(state=Stored(noise(8 * MIN_CHUNK_BYTES), reads_left=10))
    with pytest.raises(NoStateError):
        await joiner.download([await joiner.add(offer)])
    assert "could not read a part of the state that we offer: the disk has failed" in caplog.text
