"""A transfer checks its arguments, and leaves nothing behind when a call ends early."""

import asyncio

import pytest
import torch

from peergrad.averaging import (
    AsyncStateTransfer,
    NoStateError,
    SharedState,
    StateTransfer,
)
from peergrad.averaging._transfer._messages import (
    MAX_QUERY_BYTES,
)
from peergrad.utils import (
    ClosedError,
    DeadlineError,
    UsageError,
)

from .donors import (
    NAME,
    Joiner,
    Tracked,
    assert_same,
    count_alive,
    shared,
)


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

    assert asyncio.all_tasks() <= tasks
    assert not states.held
    assert count_alive(allocated) == 0
    pool = joiner.node._connections.pool
    assert all(pool.usable(donor.node.peer_id).session.is_idle for donor in donors)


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
        ({"request": bytes(MAX_QUERY_BYTES)}, "the limit is 65,536"),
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
