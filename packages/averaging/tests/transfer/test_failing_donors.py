"""A download outlasts donors that are slow, die or are broken."""

import asyncio

import pytest

from peergrad.averaging import (
    DeclinedError,
    Lossless,
    NoStateError,
    SharedState,
)
from peergrad.averaging._transfer._manifest import (
    MIN_CHUNK_BYTES,
)
from peergrad.averaging._transfer._server import HashedState
from peergrad.utils import (
    serialize,
)

from .donors import (
    LIMITS,
    MB,
    ROUND_TRIP,
    Joiner,
    Tracked,
    answering,
    assert_same,
    count_alive,
    given_by,
    noise,
    outline_of,
    shared,
)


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
    assert seconds < LIMITS.speed_seconds + 3
    assert donors[5].requests == []


async def test_donors_that_all_crawl_are_replaced(sim):
    joiner, offer = await Joiner.start(sim), shared()
    crawlers = [await joiner.add(offer, bandwidth=5000) for _ in range(4)]
    got, seconds = await joiner.timed([*crawlers, await joiner.add(offer)])
    assert_same(got, offer)
    assert seconds < LIMITS.speed_seconds + 4


async def test_a_state_that_only_a_crawling_donor_has_is_the_last_resort(sim):
    joiner = await Joiner.start(sim)
    crawler = await joiner.add(shared(300_000, seed=1, version=1), bandwidth=10_000)
    healthy = await joiner.add(shared(), seconds=0.02)

    got, seconds = await joiner.timed([crawler, healthy])
    assert_same(got, healthy.offer)
    assert LIMITS.speed_seconds < seconds < LIMITS.speed_seconds + 4

    await asyncio.sleep(10)  # What the crawler has queued drains.
    download = joiner.download([crawler, healthy])
    await asyncio.sleep(1)
    healthy.offer = None
    assert_same(await download, crawler.offer)


async def test_a_slow_link_of_our_own_does_not_use_up_the_spares(sim):
    joiner, offer = await Joiner.start(sim, bandwidth=50_000), shared(4 * MB)
    donors = [await joiner.add(offer) for _ in range(16)]
    assert_same(await joiner.download(donors), offer)
    assert 4 < sum(len(donor.requests) for donor in donors) <= 4 + LIMITS.max_slow_replacements


async def test_a_bad_patch_on_our_own_link_costs_no_donor(sim):
    joiner = await Joiner.start(sim)
    donors = [await joiner.add(shared(4 * MB, version=1)), await joiner.add(shared())]
    download = joiner.download(donors)
    await asyncio.sleep(2)
    joiner.host.bandwidth = 10_000
    await asyncio.sleep(3 * LIMITS.speed_seconds)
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


@pytest.mark.parametrize("seconds", [3, 10, LIMITS.linger_seconds - 1])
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

    assert sim.now - lost_at == pytest.approx(LIMITS.linger_seconds, abs=2)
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
        hashed = HashedState.of(offer, Lossless())
        await stream.write_message(hashed.answer)
        await stream.write(hashed.memory[0][:MIN_CHUNK_BYTES])
        await asyncio.sleep(1)
        stream.reset()

    joiner, streams = await Joiner.start(sim), []
    donor = await joiner.add(None, handler=send_one_chunk_of_a_new_state)
    with pytest.raises(NoStateError, match=f"moved on {LIMITS.max_manifests} times"):
        await joiner.download([donor])


@pytest.mark.logs_errors
async def test_the_error_says_what_each_donor_did(sim, caplog):
    async def reset(stream):
        stream.reset()

    joiner = await Joiner.start(sim)
    outcomes = {
        "it has no state for the request": await joiner.add(None),
        "(ZeroDivisionError)": await joiner.add(lambda _: 1 / 0),
        "(DeadlineError)": await joiner.add(shared(100), seconds=LIMITS.provide_seconds + 1),
        "(UsageError)": await joiner.add(SharedState(state=object())),
        "failed to provide": await joiner.add({"not": "a SharedState"}),
        "the limit is 1,000,000": await joiner.add(shared(MB + 4)),
        "reset the stream": await joiner.add(None, handler=reset),
        f"no data for {LIMITS.stall_seconds} s": await joiner.add(
            None, handler=answering(HashedState.of(shared(MB), Lossless()).answer)
        ),
        f"did not answer in {LIMITS.answer_seconds} s": await joiner.add(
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
        None, handler=answering(HashedState.of(shared(), Lossless()).answer, then=b"more")
    )
    with pytest.raises(NoStateError, match="not requested"):
        await joiner.download([pushy], background=True)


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


async def test_a_donor_that_declines_is_told_from_one_that_fails(sim):
    def decline(_):
        raise DeclinedError("it is busy\n")

    joiner, offer = await Joiner.start(sim), shared(1000)
    busy, empty, good = [await joiner.add(each) for each in (decline, None, offer)]

    with pytest.raises(NoStateError, match="it is busy") as raised:
        await joiner.download([busy, empty])

    assert raised.value.declined == {busy.node.peer_id: "it is busy"}
    assert_same(await joiner.download([busy, good]), offer)
