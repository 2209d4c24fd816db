"""State transfer, through its public names and on virtual time unless a test says otherwise."""

import asyncio
import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from peergrad.averaging import (
    AsyncStateTransfer,
    ByName,
    ByRole,
    Int8,
    Lossless,
    NoStateError,
    PackedState,
    SharedState,
    StateTransfer,
    as_codec,
)
from peergrad.averaging._codecs._scaled import ScaledFormat
from peergrad.averaging._transfer._assembly import Assembly
from peergrad.averaging._transfer._donor import MAX_UPLOADS, SILENCE_SECONDS
from peergrad.averaging._transfer._download import (
    MAX_MANIFESTS,
    MAX_PATIENCE_SECONDS,
    MIN_PATIENCE_SECONDS,
)
from peergrad.averaging._transfer._fetcher import STALL_SECONDS
from peergrad.averaging._transfer._manifest import (
    MAX_CHUNK_BYTES,
    MIN_CHUNK_BYTES,
    chunk_bytes_for,
    hash_of,
)
from peergrad.averaging._transfer._messages import (
    ANSWER_SECONDS,
    LINGER_SECONDS,
    MAX_ASK_BYTES,
    MAX_OWED_CHUNKS,
    PROVIDE_SECONDS,
    Ask,
    encode_indices,
)
from peergrad.averaging._transfer._panel import MAX_SLOW_REPLACEMENTS
from peergrad.averaging._transfer._snapshots import Snapshot
from peergrad.averaging._transfer._speed import RECENT_SECONDS
from peergrad.dht import DHT, AsyncDHT
from peergrad.p2p import AsyncNode, BrokenStreamError, Node
from peergrad.p2p.testing import Host
from peergrad.utils import (
    ClosedError,
    DeadlineError,
    ProtocolError,
    UsageError,
    deserialize,
    serialize,
)

PROTOCOL = "/peergrad/state/2/a%2Frun"
NAME = "a/run"
MB = 10**6
# Each host has half of the one-way delay.
DELAY, ROUND_TRIP = 0.01, 0.04


def noise(size, seed=0):
    return torch.rand(size // 4, generator=torch.Generator().manual_seed(seed))


def shared(size=2 * MB, *, seed=0, version=0):
    return SharedState(state={"weights": noise(size, seed), "seed": seed}, version=version)


def assert_same(got, offered):
    ours, theirs = PackedState.of(got.state), PackedState.of(offered.state)
    assert (got.version, ours.outline) == (offered.version, theirs.outline)
    assert list(map(bytes, ours.raw())) == list(map(bytes, theirs.raw()))


@dataclass
class Donor:
    host: Host
    node: AsyncNode
    offer: object
    """What `provide` returns, or a function that makes it from the request."""
    seconds: float = 0
    requests: list = field(default_factory=list)
    transfer: AsyncStateTransfer | None = None

    async def provide(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.seconds)
        return self.offer(request) if callable(self.offer) else self.offer


class Joiner:
    """A downloader, and donors that are connected to it."""

    @classmethod
    async def start(cls, sim, codec="none", **link):
        self = cls()
        self.sim, self.host = sim, sim.add_host(delay=DELAY, **link)
        self.node = await self.host.start_node()
        self.transfer = await AsyncStateTransfer(self.node, NAME, codec=codec).start()
        return self

    async def add(self, offer, *, seconds=0, bandwidth=MB, handler=None, codec="none"):
        host = self.sim.add_host(delay=DELAY, bandwidth=bandwidth)
        donor = Donor(host, await host.start_node(), offer, seconds)
        await self.node.connect(donor.node.addresses)
        if handler is None:
            donor.transfer = AsyncStateTransfer(
                donor.node, NAME, provide=donor.provide, codec=codec
            )
            await donor.transfer.start()
        else:
            donor.node.add_handler(PROTOCOL, handler)
        return donor

    def download(self, donors, **options):
        ids = [donor.node.peer_id for donor in donors]
        return self.host.spawn(self.transfer.download(ids, **options))

    async def timed(self, donors, **options):
        began = self.sim.now
        return await self.download(donors, **options), self.sim.now - began


def given_by(donor, got):
    return got.donors.get(donor.node.peer_id, 0)


def answering(answer, then=b""):
    """A handler that plays a broken donor."""

    async def handle(stream):
        await stream.read_message()
        await stream.write_message(answer)
        await stream.write(then)
        await asyncio.Event().wait()

    return handle


@pytest.fixture
def no_gc():
    """A state can take gigabytes, so freeing it must not wait for the collector."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def allocated(monkeypatch):
    """Weak references to the memory of each tensor that a download allocates."""
    storages, empty = [], PackedState.empty

    def note(outline, **options):
        packed = empty(outline, **options)
        storages.extend(weakref.ref(t.untyped_storage()) for t in packed.tensors if not t.is_meta)
        return packed

    monkeypatch.setattr(PackedState, "empty", note)
    return storages


def count_alive(references):
    return sum(each() is not None for each in references)


class Tracked:
    """Makes a new state for each request, and tells how many are still held."""

    def __init__(self, size=2 * MB):
        self.size, self._made = size, []

    def __call__(self, _):
        state = shared(self.size)
        self._made += weakref.ref(state), weakref.ref(state.state["weights"].untyped_storage())
        return state

    @property
    def held(self):
        return count_alive(self._made) > 0


# What arrives, and how fast.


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

    for donors, patience in ([fast], 0), ([slow, fast], MIN_PATIENCE_SECONDS):
        got, seconds = await joiner.timed(donors)
        assert_same(got, offer)
        assert seconds < 1.1 * ROUND_TRIP + patience


async def test_provide_may_take_two_minutes(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(), seconds=119.9)
    assert_same(await joiner.download([donor]), donor.offer)
    assert len(donor.requests) == 1


async def test_a_state_is_hashed_once_for_all_its_downloads(sim, monkeypatch):
    taken, take = [], Snapshot.of
    monkeypatch.setattr(Snapshot, "of", lambda state, c: taken.append(state) or take(state, c))
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100))
    await asyncio.gather(joiner.download([donor]), joiner.download([donor]))
    await joiner.download([donor])
    assert taken == [donor.offer]


def test_chunks_grow_with_the_state_within_bounds():
    sizes = [chunk_bytes_for(size) for size in (0, MB, 50 * MB, 400 * MB, 2**40)]
    assert sizes == [MIN_CHUNK_BYTES, MIN_CHUNK_BYTES, 2**18, MAX_CHUNK_BYTES, MAX_CHUNK_BYTES]


# The choice of a manifest.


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

    assert chosen_at == [pytest.approx(MAX_PATIENCE_SECONDS + 2 * ROUND_TRIP, abs=0.02)]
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


# Donors that fail.


async def test_a_donor_that_dies_is_replaced_by_the_first_spare(sim):
    joiner, offer = await Joiner.start(sim), shared(8 * MB)
    donors = [await joiner.add(offer) for _ in range(6)]
    download = joiner.download(donors)
    await asyncio.sleep(0.5)
    donors[0].host.crash()

    got = await download

    assert_same(got, offer)
    assert given_by(donors[4], got) > MB
    assert donors[5].requests == []


@pytest.mark.parametrize("size", [1000, 2 * MB])
async def test_a_donor_that_sends_a_bad_chunk_is_replaced(sim, size):
    joiner, offer = await Joiner.start(sim), shared(size)
    bad = [await joiner.add(shared(size)) for _ in range(4)]
    for donor in bad:
        await joiner.download([donor])
        donor.offer.state["weights"].add_(1)  # After it was hashed.
    good = await joiner.add(offer)

    got = await joiner.download([*bad, good])

    assert_same(got, offer)
    assert got.donors == {good.node.peer_id: size}
    with pytest.raises(NoStateError, match="does not match its hash"):
        await joiner.download(bad)


@pytest.mark.parametrize("fault", ["frozen", "crawling"])
async def test_a_donor_that_hardly_sends_does_not_hold_up_the_end(sim, fault):
    joiner, offer = await Joiner.start(sim), shared()
    laggards, healthy = [await joiner.add(offer) for _ in range(2)], await joiner.add(offer)
    download = asyncio.ensure_future(joiner.timed([*laggards, healthy]))
    await asyncio.sleep(0.2)
    for laggard in laggards:
        if fault == "frozen":
            laggard.host.freeze()
        else:
            laggard.host.bandwidth = 2000

    got, seconds = await download

    assert_same(got, offer)
    assert seconds < 2.6


async def test_frozen_donors_are_replaced(sim):
    joiner, offer = await Joiner.start(sim), shared(4 * MB)
    donors = [await joiner.add(offer) for _ in range(5)]
    download = asyncio.ensure_future(joiner.timed(donors))
    await asyncio.sleep(0.5)
    for donor in donors[:4]:
        donor.host.freeze()

    got, seconds = await download

    assert_same(got, offer)
    assert MB < given_by(donors[4], got) < 3 * MB
    assert seconds < 25


async def test_a_donor_far_slower_than_another_makes_way_for_a_spare(sim):
    joiner, offer = await Joiner.start(sim), shared(20 * MB)
    rates = 500_000, 30_000, 100_000, 100_000, 10 * MB, 10 * MB
    donors = [await joiner.add(offer, bandwidth=rate) for rate in rates]

    got, seconds = await joiner.timed(donors)

    assert_same(got, offer)
    assert seconds < RECENT_SECONDS + 3
    assert donors[5].requests == []


async def test_donors_that_all_crawl_are_replaced(sim):
    joiner, offer = await Joiner.start(sim), shared()
    crawlers = [await joiner.add(offer, bandwidth=5000) for _ in range(4)]
    got, seconds = await joiner.timed([*crawlers, await joiner.add(offer)])
    assert_same(got, offer)
    assert seconds < RECENT_SECONDS + 4


async def test_a_state_that_only_a_crawling_donor_has_is_the_last_resort(sim):
    joiner = await Joiner.start(sim)
    crawler = await joiner.add(shared(300_000, seed=1, version=1), bandwidth=10_000)
    healthy = await joiner.add(shared(), seconds=0.02)

    got, seconds = await joiner.timed([crawler, healthy])
    assert_same(got, healthy.offer)
    assert RECENT_SECONDS < seconds < RECENT_SECONDS + 4

    await asyncio.sleep(10)  # What the crawler has queued drains.
    download = joiner.download([crawler, healthy])
    await asyncio.sleep(1)
    healthy.offer = None
    assert_same(await download, crawler.offer)


async def test_a_slow_link_of_our_own_does_not_use_up_the_spares(sim):
    joiner, offer = await Joiner.start(sim, bandwidth=50_000), shared(4 * MB)
    donors = [await joiner.add(offer) for _ in range(16)]
    assert_same(await joiner.download(donors), offer)
    assert 4 < sum(len(donor.requests) for donor in donors) <= 4 + MAX_SLOW_REPLACEMENTS


async def test_a_bad_patch_on_our_own_link_costs_no_donor(sim):
    joiner = await Joiner.start(sim)
    donors = [await joiner.add(shared(4 * MB, version=1)), await joiner.add(shared())]
    download = joiner.download(donors)
    await asyncio.sleep(2)
    joiner.host.bandwidth = 10_000
    await asyncio.sleep(3 * RECENT_SECONDS)
    joiner.host.bandwidth = MB
    assert_same(await download, donors[0].offer)


async def test_a_broken_connection_resumes_with_the_same_state(sim, no_gc):
    joiner, states = await Joiner.start(sim), Tracked(4 * MB)
    donor = await joiner.add(states)
    download = joiner.download([donor])
    for _ in range(5):
        await asyncio.sleep(0.7)
        donor.host.reset_connections()

    assert_same(await download, shared(4 * MB))
    assert len(donor.requests) == 1
    assert donor.host.bytes_sent < 5 * MB
    await asyncio.sleep(ROUND_TRIP)
    assert not states.held


@pytest.mark.parametrize("seconds", [3, 10, LINGER_SECONDS - 1])
async def test_a_download_outlasts_a_partition(sim, seconds):
    joiner, offer = await Joiner.start(sim), shared(8 * MB)
    donors = [await joiner.add(offer) for _ in range(2)]
    download = joiner.download(donors)
    await asyncio.sleep(2)
    sim.partition([joiner.host], [donor.host for donor in donors])
    await asyncio.sleep(seconds)
    for donor in donors:
        donor.offer = shared(version=1)
    sim.heal()

    assert_same(await download, offer)
    assert [len(donor.requests) for donor in donors] == [1, 1]
    assert sum(donor.host.bytes_sent for donor in donors) < 9 * MB


async def test_a_lost_donor_is_given_up_once_its_state_would_be_gone(sim, no_gc, allocated):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared())
    download = joiner.download([donor])
    await asyncio.sleep(1)
    donor.host.crash()
    lost_at = sim.now

    with pytest.raises(NoStateError, match="cannot reach"):
        await download

    assert sim.now - lost_at == pytest.approx(LINGER_SECONDS, abs=2)
    assert (len(allocated), count_alive(allocated)) == (1, 0)


async def test_a_donor_that_is_lost_before_it_has_sent_anything_is_given_up_at_once(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(), seconds=60)
    download = joiner.download([donor], timeout=2)
    await asyncio.sleep(1)
    donor.host.crash()
    with pytest.raises(NoStateError, match="cannot reach"):
        await download


async def test_when_the_donors_have_moved_on_what_still_matches_is_kept(sim):
    frozen = noise(2 * MB)
    first = SharedState(state=[frozen, noise(MB, 1)], version=5)
    later = SharedState(state=[noise(MB, 2), frozen], version=6)
    joiner, versions = await Joiner.start(sim), []
    dying, other = await joiner.add(first), await joiner.add(shared(version=4))
    download = joiner.download([dying, other], on_outline=lambda _, v: versions.append(v))
    await asyncio.sleep(2.6)
    other.offer = later
    dying.host.crash()

    got = await download

    assert_same(got, later)
    assert versions == [5, 6]
    assert given_by(other, got) == MB


async def test_a_donor_that_never_stops_moving_on_is_given_up(sim):
    async def send_one_chunk_of_a_new_state(stream):
        offer = shared(2 * MIN_CHUNK_BYTES, seed=len(streams))
        streams.append(stream)
        snapshot = Snapshot.of(offer, Lossless())
        await stream.write_message(snapshot.answer)
        await stream.write(snapshot.memory[0][:MIN_CHUNK_BYTES])
        await asyncio.sleep(1)
        stream.reset()

    joiner, streams = await Joiner.start(sim), []
    donor = await joiner.add(None, handler=send_one_chunk_of_a_new_state)
    with pytest.raises(NoStateError, match=f"moved on {MAX_MANIFESTS} times"):
        await joiner.download([donor])


@pytest.mark.logs_errors
async def test_the_error_says_what_each_donor_did(sim, caplog):
    async def reset(stream):
        stream.reset()

    joiner = await Joiner.start(sim)
    outcomes = {
        "it has no state for the request": await joiner.add(None),
        "(ZeroDivisionError)": await joiner.add(lambda _: 1 / 0),
        "(DeadlineError)": await joiner.add(shared(100), seconds=PROVIDE_SECONDS + 1),
        "(UsageError)": await joiner.add(SharedState(state=object())),
        "failed to provide": await joiner.add({"not": "a SharedState"}),
        "the limit is 1,000,000": await joiner.add(shared(MB + 4)),
        "reset the stream": await joiner.add(None, handler=reset),
        f"no data for {STALL_SECONDS} s": await joiner.add(
            None, handler=answering(Snapshot.of(shared(MB), Lossless()).answer)
        ),
        f"did not answer in {ANSWER_SECONDS} s": await joiner.add(
            None, handler=lambda _: asyncio.Event().wait()
        ),
        "does not serve": (closed := await joiner.add(None)),
        "refused": (dead := await joiner.add(None)),
    }
    await closed.transfer.close()
    dead.host.crash()

    with pytest.raises(NoStateError) as caught:
        await joiner.download(outcomes.values(), max_bytes=MB)

    said = dict(line.strip().split(": ", 1) for line in str(caught.value).split("\n")[1:])
    for outcome, donor in outcomes.items():
        assert outcome in said[str(donor.node.peer_id)]
    assert "ZeroDivisionError: division by zero" in caplog.text
    recovered = outcomes["(ZeroDivisionError)"]
    recovered.offer = shared(100)
    assert_same(await joiner.download([recovered]), recovered.offer)
    with pytest.raises(NoStateError, match="no other peer to ask"):
        await joiner.download([])


def outline_of(dtype, shape):
    return serialize({"<peergrad: tensor>": (dtype, shape)})


MALFORMED_ANSWERS = {
    "no msgpack": b"\xc1",
    "too few fields": serialize((0, serialize(None))),
    "a version that is text": serialize(("0", serialize(None), b"")),
    "a version that is a bool": serialize((True, serialize(None), b"")),
    "an outline that is no msgpack": serialize((0, b"\xc1", b"")),
    "an unknown dtype": serialize((0, outline_of("load", (1,)), bytes(16))),
    "a negative size": serialize((0, outline_of("int8", (-1,)), b"")),
    "a petabyte": serialize((0, outline_of("int8", (2**50,)), bytes(16))),
    "too few hashes": serialize((0, outline_of("int8", (2**35,)), bytes(16))),
    "too many hashes": serialize((0, outline_of("int8", (1,)), bytes(32))),
    "part of a hash": serialize((0, outline_of("int8", (1,)), bytes(15))),
    "codecs that are no table": serialize((0, serialize(None), b"", ["int8"])),
    "a codec that is no text": serialize((0, outline_of("float32", (999,)), bytes(16), {0: 8})),
    "too many fields": serialize((0, serialize(None), b"", {}, {})),
    "a refusal with control codes": serialize("\x1b[2J"),
}


@pytest.mark.parametrize("answer", MALFORMED_ANSWERS.values(), ids=MALFORMED_ANSWERS)
async def test_a_donor_with_a_malformed_manifest_is_dropped(sim, allocated, answer):
    joiner, chosen = await Joiner.start(sim), []
    broken = await joiner.add(None, handler=answering(answer))
    with pytest.raises(NoStateError, match=r"malformed|wrongly|limit|hashes"):
        await joiner.download([broken], on_outline=lambda *_: chosen.append(True), timeout=1)
    assert not chosen
    assert not allocated


async def test_a_state_over_max_bytes_is_refused_before_it_takes_memory(sim, allocated):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(MB))
    with pytest.raises(NoStateError, match="1,000,000 bytes, and the limit is 999,999"):
        await joiner.download([donor], max_bytes=MB - 1)
    assert not allocated
    assert_same(await joiner.download([donor], max_bytes=MB), donor.offer)


async def test_a_donor_that_sends_what_was_not_requested_is_dropped(sim):
    joiner = await Joiner.start(sim)
    pushy = await joiner.add(
        None, handler=answering(Snapshot.of(shared(), Lossless()).answer, then=b"more")
    )
    with pytest.raises(NoStateError, match="not requested"):
        await joiner.download([pushy], background=True)


# Codecs.


def round_trip(name, tensor):
    codec = as_codec(name)
    return codec.decode(codec.encode(tensor), tensor.shape, tensor.dtype)


async def test_a_codec_takes_the_finite_floats_that_it_makes_smaller(sim):
    lossy = [noise(4 * MB).reshape(100, -1).T, noise(4000).bfloat16(), noise(4000).double()]
    exact = [torch.arange(999), noise(4000).fill_(-math.inf), noise(40), torch.empty(0)]
    offer = SharedState(state=[[each.requires_grad_() for each in lossy], exact, "text"])
    joiner = await Joiner.start(sim, "int4")
    donors = [await joiner.add(offer, bandwidth=MB // 10, codec="int4") for _ in range(2)]

    got = await joiner.download(donors)

    decoded = [round_trip("int4", each) for each in lossy]
    assert_same(got, SharedState(state=[decoded, exact, "text"]))
    payloads = [as_codec("int4").encode(each) for each in lossy]
    assert sum(got.donors.values()) == sum(each.nbytes for each in payloads + exact)
    assert all(given_by(donor, got) for donor in donors)


async def test_a_choice_goes_by_path_and_top_key_and_plain_tensors_are_reused(sim):
    choice = ByRole({"optimizer": ByName({"optimizer.7.0.mean": "int8"}, default="bf16")})
    weights, mean, square = (noise(400_000, seed) for seed in range(3))
    offer = SharedState(state={"model": weights, "optimizer": {7: [{"mean": mean}, square]}})
    joiner = await Joiner.start(sim, choice)
    donor = await joiner.add(offer, codec=choice)

    got = await joiner.download([donor], reuse=[weights, mean, square])

    optimizer = {7: [{"mean": round_trip("int8", mean)}, round_trip("bf16", square)]}
    assert_same(got, SharedState(state={"model": weights, "optimizer": optimizer}))
    assert given_by(donor, got) == 391 * (260 + 516)


async def test_a_state_is_encoded_once_and_limits_apply_to_it_decoded(sim, allocated, monkeypatch):
    encoded, encode, seen = [], ScaledFormat.encode, []
    monkeypatch.setattr(ScaledFormat, "encode", lambda *given: encoded.append(1) or encode(*given))
    joiner = await Joiner.start(sim, "int8")
    donor = await joiner.add(shared(MB), codec="int8")
    with pytest.raises(NoStateError, match="1,000,000 bytes, and the limit is 999,999"):
        await joiner.download([donor], max_bytes=MB - 1)
    assert not allocated
    await joiner.download([donor], max_bytes=MB, on_outline=lambda state, _: seen.append(state))
    assert [(s["weights"].dtype, s["weights"].nbytes) for s in seen] == [(torch.float32, MB)]
    assert len(encoded) == 1


@pytest.mark.parametrize("ours", ["none", "int4"])
async def test_a_donor_with_another_codec_is_dropped_and_a_plain_one_never(sim, allocated, ours):
    joiner = await Joiner.start(sim, ours)
    lossy, plain = await joiner.add(shared(version=1), codec="int8"), await joiner.add(shared())
    cause = f"'weights' with the codec 'int8', and here .* '{ours}'; give both .* same `codec`"
    with pytest.raises(NoStateError, match=cause):
        await joiner.download([lossy])
    assert not allocated
    assert_same(await joiner.download([lossy, plain]), plain.offer)


@pytest.mark.parametrize(
    ("dtype", "size", "signatures", "cause"),
    [
        ("float32", 999, {1: "int8"}, "tensor 1 of 1"),
        ("float32", 999, {-1: "int8"}, "tensor -1 of 1"),
        ("int32", 999, {0: "int8"}, "takes 'none'"),
        ("float32", 1, {0: "int8"}, "takes 'none'"),
        ("float32", 2**33, {0: "int8"}, "bytes of hashes"),
        ("float32", 2**50, {0: "int8"}, "the limit is"),
    ],
)
async def test_a_wrong_encoding_is_refused_before_it_takes_memory(
    sim, allocated, dtype, size, signatures, cause
):
    joiner = await Joiner.start(sim, "int8")
    answer = serialize((0, outline_of(dtype, (size,)), bytes(16), signatures))
    with pytest.raises(NoStateError, match=cause):
        await joiner.download([await joiner.add(None, handler=answering(answer))])
    assert not allocated


class Fragile(Int8):
    def are_finite(self, records, dtype):
        if records.min() == 255:
            raise IndexError("it did not expect these bytes")
        return True


@pytest.mark.parametrize(
    ("codec", "cause"), [(Int8(), "stands for NaN or infinity"), (Fragile(), "did not expect")]
)
async def test_a_payload_that_cannot_be_decoded_drops_only_its_donors(sim, codec, cause):
    joiner, payload = await Joiner.start(sim, codec), b"\xff" * 260
    _, outline, _, signatures = deserialize(Snapshot.of(shared(1024), codec).answer)
    handler = answering(serialize((1, outline, hash_of(payload), signatures)), then=payload)
    broken = [await joiner.add(None, handler=handler) for _ in range(5)]
    sound = await joiner.add(shared(1024), codec=codec)
    with pytest.raises(NoStateError, match=cause):
        await joiner.download(broken)
    got = await joiner.download([*broken[:2], sound, *broken[2:]])
    assert torch.equal(got.state["weights"], round_trip("int8", noise(1024)))


def test_a_plain_manifest_says_nothing_of_codecs():
    fields = deserialize(Snapshot.of(shared(1024), Lossless()).answer)
    assert list(map(type, fields)) == [int, bytes, bytes]


# The donor's side.


@pytest.mark.parametrize("size", [1000, 2 * MB])
async def test_both_sides_let_go_at_once_after_a_download(sim, no_gc, size):
    joiner, states = await Joiner.start(sim), Tracked(size)
    donors = [await joiner.add(states, bandwidth=rate) for rate in (MB, MB, 10_000)]

    got = await joiner.download(donors)
    copy = weakref.ref(got.state["weights"].untyped_storage())
    del got
    await asyncio.sleep(0.1)

    assert count_alive([copy]) == 0
    assert not states.held


async def test_a_donor_of_another_state_lets_it_go_during_the_download(sim, no_gc):
    joiner, states = await Joiner.start(sim), Tracked()
    download = joiner.download([await joiner.add(states), await joiner.add(shared(version=1))])
    await asyncio.sleep(0.5)
    assert not states.held
    assert (await download).version == 1


async def test_a_state_lingers_after_its_stream_breaks(sim, no_gc):
    joiner, states = await Joiner.start(sim), Tracked()
    joiner.download([await joiner.add(states)]).add_done_callback(asyncio.Task.exception)
    await asyncio.sleep(1)
    joiner.host.crash()
    await asyncio.sleep(LINGER_SECONDS - 1)
    assert states.held
    await asyncio.sleep(2)
    assert not states.held


async def test_uploads_past_the_limit_are_refused_at_once(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100), seconds=10)
    admitted = [joiner.download([donor]) for _ in range(MAX_UPLOADS)]
    await asyncio.sleep(1)

    with pytest.raises(NoStateError, match="busy"):
        await joiner.download([donor], timeout=2 * ROUND_TRIP)
    admitted.pop().cancel()  # That ends its `provide`, and frees its place.
    await asyncio.sleep(ROUND_TRIP)
    for got in await asyncio.gather(*admitted, joiner.download([donor])):
        assert_same(got, donor.offer)


BAD_DOWNLOADERS = {
    "a malformed ask": (serialize("hello"), [], 1),
    "an oversized ask": (bytes(MAX_ASK_BYTES + 1), [], 1),
    "a chunk that does not exist": (Ask(1, None, False).encode(), [10**6], 1),
    "too many chunks": (Ask(1, None, False).encode(), [0] * (MAX_OWED_CHUNKS + 1), 1),
    "silence": (Ask(1, None, False).encode(), [], SILENCE_SECONDS + 1),
}


@pytest.mark.parametrize(("ask", "indices", "limit"), BAD_DOWNLOADERS.values(), ids=BAD_DOWNLOADERS)
async def test_a_donor_hangs_up_on_a_broken_downloader_and_goes_on(sim, ask, indices, limit):
    async def misbehave():
        with await joiner.node.open_stream(donor.node.peer_id, PROTOCOL) as stream:
            await stream.write_message(ask)
            await stream.write(encode_indices(indices))
            while await stream.read():
                pass

    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100))
    with pytest.raises(BrokenStreamError):
        await asyncio.wait_for(misbehave(), limit)
    assert_same(await joiner.download([donor]), donor.offer)


# Foreground and background.


async def test_a_background_download_gives_way_and_is_not_taken_for_stalled(sim):
    rate = 20_000
    offers = {"snapshot": shared(MB), "record": shared(2 * SILENCE_SECONDS * rate, seed=1)}
    joiner = await Joiner.start(sim, bandwidth=rate)
    donor = await joiner.add(offers.get)
    snapshot = joiner.download([donor], request="snapshot", background=True)
    await asyncio.sleep(5)

    record, seconds = await joiner.timed([donor], request="record")

    assert_same(record, offers["record"])
    # The snapshot's two chunks in flight hold up first the answer, and then the data.
    assert seconds < 2 * SILENCE_SECONDS + 4 * MIN_CHUNK_BYTES / rate + 1
    assert not snapshot.done()
    assert_same(await snapshot, offers["snapshot"])
    assert donor.host.bytes_sent < 1.01 * (MB + 2 * SILENCE_SECONDS * rate)
    assert donor.requests == ["snapshot", "record"]


async def test_records_come_sooner_beside_a_background_snapshot_which_still_fills_the_link(sim):
    offers = {"snapshot": shared(8 * MB), "record": shared(20_000, seed=1)}

    async def longest_wait(*, background):
        joiner = await Joiner.start(sim, bandwidth=2 * MB)
        donors = [await joiner.add(offers.get, bandwidth=10 * MB) for _ in range(4)]
        timed = joiner.timed(donors, request="snapshot", background=background)
        snapshot, waits = asyncio.ensure_future(timed), []
        while not snapshot.done():
            waits.append((await joiner.timed(donors[:1], request="record"))[1])
            await asyncio.sleep(0.1)
        assert snapshot.result()[1] < 4.5
        return max(waits)

    assert await longest_wait(background=True) < 2 / 3 * await longest_wait(background=False)


async def test_a_foreground_download_that_waits_for_its_answer_holds_nothing_up(sim):
    joiner = await Joiner.start(sim)
    waiting = joiner.download([await joiner.add(shared(100), seconds=60)])
    _, seconds = await joiner.timed([await joiner.add(shared())], background=True)
    assert seconds < 2.5
    await waiting


# Ending early.


@pytest.mark.parametrize("after", [0, 0.03, 0.07, 0.15, 1])
@pytest.mark.parametrize("ending", ["cancel", "close", "timeout"])
async def test_an_early_end_leaves_nothing_behind(sim, no_gc, allocated, ending, after):
    joiner, states = await Joiner.start(sim), Tracked()
    donors = [await joiner.add(states), await joiner.add(states, seconds=100)]
    await asyncio.sleep(1)
    tasks = asyncio.all_tasks()
    download = joiner.download(donors, timeout=after + 1e-9 if ending == "timeout" else None)
    await asyncio.sleep(after)
    if ending == "cancel":
        download.cancel()
    elif ending == "close":
        await joiner.transfer.close()

    errors = {"cancel": asyncio.CancelledError, "close": ClosedError, "timeout": DeadlineError}
    with pytest.raises(errors[ending]):
        await download
    await asyncio.sleep(0.5)

    assert asyncio.all_tasks() == tasks
    assert not states.held
    assert count_alive(allocated) == 0
    pool = joiner.node._connections.pool
    assert all(pool.usable(donor.node.peer_id).is_idle for donor in donors)


async def test_a_timeout_says_how_far_each_donor_got(sim):
    joiner = await Joiner.start(sim)
    donors = [await joiner.add(shared()), await joiner.add(shared(), seconds=9)]
    with pytest.raises(DeadlineError, match=r"in 1 s:\n.* of 2,000,000 bytes\n.*not answered"):
        await joiner.download(donors, timeout=1)


async def test_closing_a_donor_ends_its_uploads(sim, no_gc):
    joiner, states = await Joiner.start(sim), Tracked()
    donor = await joiner.add(states)
    download = joiner.download([donor])
    await asyncio.sleep(1)
    await donor.transfer.close()
    assert not states.held
    with pytest.raises(NoStateError, match="does not serve"):
        await download


async def test_a_name_that_is_taken_is_refused_and_its_holder_goes_on(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100))
    with pytest.raises(UsageError, match="already serves"):
        await AsyncStateTransfer(donor.node, NAME, provide=donor.provide).start()
    assert_same(await joiner.download([donor]), donor.offer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"donors": ["12D3KooW"]}, "donors must be a list of PeerIds"),
        ({"reuse": torch.ones(2)}, "reuse must be a list of Tensors"),
        ({"donors": None}, "donors must be a list of PeerIds"),
        ({"request": object()}, "request cannot be sent: .* object is not supported"),
        ({"on_outline": asyncio.sleep}, "on_outline must be a plain function"),
        ({"request": bytes(MAX_ASK_BYTES)}, "the limit is 65,536"),
        ({"on_outline": 3}, "on_outline must be a function"),
        ({"max_bytes": -1}, "max_bytes must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
async def test_bad_arguments_are_the_callers_fault(sim, options, message):
    joiner = await Joiner.start(sim)
    with pytest.raises(UsageError, match=message):
        await joiner.transfer.download(**{"donors": []} | options)


async def test_bad_arguments_to_the_constructors_are_too(sim):
    node = await sim.add_host().start_node()
    with pytest.raises(UsageError, match="dht must be an AsyncDHT or an AsyncNode, not str"):
        AsyncStateTransfer("dht", NAME)
    with pytest.raises(UsageError, match="dht must be a DHT or a Node, not AsyncNode"):
        StateTransfer(node, NAME)
    with pytest.raises(UsageError, match="name must be"):
        AsyncStateTransfer(node, "")
    with pytest.raises(UsageError, match="provide must be a function"):
        AsyncStateTransfer(node, NAME, provide=shared(100))
    with pytest.raises(UsageError, match="unknown codec 'zip'"):
        AsyncStateTransfer(node, NAME, codec="zip")
    with pytest.raises(ClosedError, match="start the StateTransfer first"):
        await AsyncStateTransfer(node, NAME).download([])
    for version in (1.0, "1", True, None, 2**64):
        with pytest.raises(UsageError, match="version must be a 64-bit integer"):
            SharedState(state=None, version=version)


async def test_a_provide_that_is_not_async_is_named_in_the_donors_log(sim, caplog):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(None)
    await donor.transfer.close()
    await AsyncStateTransfer(donor.node, NAME, provide=lambda _: shared(100)).start()
    with pytest.raises(NoStateError, match="failed to provide"):
        await joiner.download([donor])
    assert "must be an async function" in caplog.text


# Many faults at once.


@pytest.mark.parametrize("sim", range(12), indirect=True)
async def test_whatever_the_donors_do_one_whole_state_arrives(sim, no_gc, allocated):
    random = sim.random
    size, frozen = random.choice([20_000, 2 * MB]), noise(100_000)

    def offer(version):
        return SharedState(state=[frozen, noise(size, version)], version=version)

    joiner = await Joiner.start(sim)
    donors = [await joiner.add(offer(random.randrange(3)), bandwidth=size // 4) for _ in range(7)]
    fragile = random.sample(donors, 6)
    download = joiner.download(
        donors, background=random.random() < 0.5, reuse=random.choice([[], [frozen]]), timeout=900
    )
    for _ in range(15):
        await asyncio.sleep(random.uniform(0, 0.4))
        donor = random.choice(fragile)
        donor.offer = offer(donor.offer.version + random.randrange(2))
        host = donor.host
        if fault := random.choice([host.crash, host.freeze, host.reset_connections, None]):
            fault()
        else:
            host.bandwidth = 3000

    got = await download

    assert_same(got, offer(got.version))
    assert count_alive(allocated) == 2


# The blocking twin, on real sockets.


def test_the_blocking_twin_downloads_from_two_donors():
    offer = shared(20 * MB, version=3)
    with (
        DHT() as first,
        DHT(first.addresses) as second,
        DHT(first.addresses) as third,
        StateTransfer(first, NAME, provide=lambda _: offer),
        StateTransfer(second, NAME, provide=lambda _: offer),
        StateTransfer(third, NAME) as transfer,
    ):
        got = transfer.download([first.peer_id, second.peer_id])
        assert_same(got, offer)
        assert sum(got.donors.values()) == 20 * MB
    transfer.close()
    with pytest.raises(ClosedError):
        transfer.download([first.peer_id])


def test_the_blocking_twin_takes_a_codec():
    with (
        DHT() as first,
        DHT(first.addresses) as second,
        StateTransfer(first, NAME, provide=lambda _: shared(MB), codec="bf16"),
        StateTransfer(second, NAME, codec="bf16") as transfer,
    ):
        got = transfer.download([first.peer_id])
    assert torch.equal(got.state["weights"], noise(MB).bfloat16().float())


def test_calls_of_a_blocking_provide_run_side_by_side_off_the_loop():
    calls = 40  # More than any node has workers.
    all_have_begun = threading.Barrier(calls, timeout=30)

    def provide(request):
        all_have_begun.wait()
        return SharedState(state=torch.tensor(request))

    with (
        Node() as donor,
        Node(donor.addresses) as node,
        StateTransfer(donor, NAME, provide=provide),
        StateTransfer(node, NAME) as transfer,
    ):
        downloads = [transfer.core.download([donor.peer_id], request=n) for n in range(calls)]
        futures = list(map(node.submit, downloads))
        assert [future.result().state.item() for future in futures] == list(range(calls))
        threads = [t for t in threading.enumerate() if t.name.startswith("peergrad-provide")]
    assert len(threads) >= calls
    for thread in threads:
        thread.join(30)
    assert not any(thread.is_alive() for thread in threads)


def test_closing_the_blocking_twin_ends_a_download_on_another_thread():
    asked, may_return = threading.Event(), threading.Event()

    def provide(_):
        asked.set()
        may_return.wait(30)

    with (
        Node() as donor,
        Node(donor.addresses) as node,
        StateTransfer(donor, NAME, provide=provide),
        StateTransfer(node, NAME) as transfer,
        ThreadPoolExecutor() as caller,
    ):
        download = caller.submit(transfer.download, [donor.peer_id])
        assert asked.wait(30)
        transfer.close()
        may_return.set()
        with pytest.raises(ClosedError):
            download.result()


def test_a_chunk_that_is_being_written_holds_up_its_duplicate_and_no_other(monkeypatch):
    offer = shared(2 * MIN_CHUNK_BYTES)
    snapshot = Snapshot.of(offer, Lossless())
    first, second = (chunk.within(snapshot.memory) for chunk in snapshot.manifest.chunks)
    assembly, copy, copied = Assembly(snapshot.manifest), np.copyto, []
    is_writing, may_finish = threading.Event(), threading.Event()

    def copy_the_first_slowly(place, data):
        if data is first:
            is_writing.set()
            assert may_finish.wait(30)
        copy(place, data)
        copied.append(data)

    monkeypatch.setattr(np, "copyto", copy_the_first_slowly)
    with ThreadPoolExecutor() as threads:
        original = threads.submit(assembly.store, 0, first)
        assert is_writing.wait(30)
        duplicate = threads.submit(lambda: (assembly.store(0, first), assembly.missing))
        assert assembly.store(1, second)
        may_finish.set()
        assert original.result()
        assert duplicate.result() == (True, [])
    assert copied == [second, first]
    assert torch.equal(assembly.unpack()["weights"], offer.state["weights"])


def test_the_blocking_twin_refuses_an_async_provide():
    with Node() as node, pytest.raises(UsageError, match="provide must be a plain function"):
        StateTransfer(node, NAME, provide=asyncio.sleep)
