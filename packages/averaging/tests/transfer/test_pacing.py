"""A background download gives way to one in the foreground."""

import asyncio

from peergrad.averaging._transfer._manifest import (
    MIN_CHUNK_BYTES,
)

from .donors import (
    LIMITS,
    MB,
    Joiner,
    assert_same,
    shared,
)


async def test_a_background_download_gives_way_and_is_not_taken_for_stalled(sim):
    rate = 20_000
    offers = {"snapshot": shared(MB), "record": shared(2 * LIMITS.silence_seconds * rate, seed=1)}
    joiner = await Joiner.start(sim, bandwidth=rate)
    donor = await joiner.add(offers.get)
    snapshot = joiner.download([donor], request="snapshot", background=True)
    await asyncio.sleep(5)

    record, seconds = await joiner.timed([donor], request="record")

    assert_same(record, offers["record"])
    # The snapshot's two chunks in flight hold up first the answer, and then the data.
    assert seconds < 2 * LIMITS.silence_seconds + 4 * MIN_CHUNK_BYTES / rate + 1
    assert not snapshot.done()
    assert_same(await snapshot, offers["snapshot"])
    assert donor.host.bytes_sent < 1.01 * (MB + 2 * LIMITS.silence_seconds * rate)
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
