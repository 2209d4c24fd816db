"""A donor holds a state no longer than it must, and outlasts broken downloaders."""

import asyncio
import weakref

import pytest

from peergrad.averaging import (
    NoStateError,
)
from peergrad.averaging._transfer._messages import (
    MAX_OWED_CHUNKS,
    MAX_QUERY_BYTES,
    StateQuery,
    encode_indices,
)
from peergrad.p2p import BrokenStreamError
from peergrad.utils import (
    serialize,
)

from .donors import (
    LIMITS,
    MB,
    PROTOCOL,
    ROUND_TRIP,
    Joiner,
    Tracked,
    assert_same,
    count_alive,
    shared,
)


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
    await asyncio.sleep(LIMITS.linger_seconds - 1)
    assert states.held
    await asyncio.sleep(2)
    assert not states.held


async def test_uploads_past_the_limit_are_refused_at_once(sim):
    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100), seconds=10)
    admitted = [joiner.download([donor]) for _ in range(LIMITS.max_uploads)]
    await asyncio.sleep(1)

    with pytest.raises(NoStateError, match="busy"):
        await joiner.download([donor], timeout=2 * ROUND_TRIP)
    admitted.pop().cancel()  # That ends its `provide`, and frees its place.
    await asyncio.sleep(ROUND_TRIP)
    for got in await asyncio.gather(*admitted, joiner.download([donor])):
        assert_same(got, donor.offer)


BAD_DOWNLOADERS = {
    "a malformed query": (serialize("hello"), [], 1),
    "an oversized query": (bytes(MAX_QUERY_BYTES + 1), [], 1),
    "a chunk that does not exist": (StateQuery(1, None, False).encode(), [10**6], 1),
    "too many chunks": (StateQuery(1, None, False).encode(), [0] * (MAX_OWED_CHUNKS + 1), 1),
    "silence": (StateQuery(1, None, False).encode(), [], LIMITS.silence_seconds + 1),
}


@pytest.mark.parametrize(
    ("query", "indices", "limit"), BAD_DOWNLOADERS.values(), ids=BAD_DOWNLOADERS
)
async def test_a_donor_hangs_up_on_a_broken_downloader_and_goes_on(sim, query, indices, limit):
    async def misbehave():
        with await joiner.node.open_stream(donor.node.peer_id, PROTOCOL) as stream:
            await stream.write_message(query)
            await stream.write(encode_indices(indices))
            while await stream.read():
                pass

    joiner = await Joiner.start(sim)
    donor = await joiner.add(shared(100))
    with pytest.raises(BrokenStreamError):
        await asyncio.wait_for(misbehave(), limit)
    assert_same(await joiner.download([donor]), donor.offer)
