import asyncio

import pytest

from peergrad.utils import ChangeNotifier, DeadlineError, race, wait_at_most


async def after(seconds, outcome):
    await asyncio.sleep(seconds)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


async def test_a_notification_wakes_all_who_wait_and_nobody_later(sim):
    changes = ChangeNotifier()
    waiters = [asyncio.create_task(changes.wait()) for _ in range(2)]
    await asyncio.sleep(1)
    changes.notify()
    assert await wait_at_most(1, asyncio.gather(*waiters))
    assert not await wait_at_most(1, changes.wait())


async def test_a_condition_is_tested_at_once_and_after_each_notification(sim):
    changes, items = ChangeNotifier(), []
    await changes.wait_until(lambda: not items)
    waiter = asyncio.create_task(changes.wait_until(lambda: len(items) == 2))
    for item in range(2):
        await asyncio.sleep(1)
        assert not waiter.done()
        items.append(item)
        changes.notify()
    await waiter


async def test_a_timed_wait_tells_whether_it_finished(sim):
    assert await wait_at_most(2, asyncio.sleep(1))
    assert not await wait_at_most(2, asyncio.sleep(5))
    assert await wait_at_most(None, asyncio.sleep(5))
    assert sim.now == 8


async def test_a_timed_wait_hides_no_timeout_but_its_own(sim):
    with pytest.raises(DeadlineError, match="inner"):
        await wait_at_most(2, after(1, DeadlineError("inner")))


async def test_a_race_ends_as_its_first_runner_does(sim):
    assert await race(after(2, "slow"), after(1, "quick")) == "quick"
    with pytest.raises(KeyError):
        await race(after(2, "slow"), after(1, KeyError()))
    assert await race(after(0, "first"), after(0, KeyError())) == "first"
    assert sim.now == 2


@pytest.mark.parametrize("patience", [0.5, None], ids=["cancelled", "won"])
async def test_a_race_leaves_no_runner_behind(sim, patience):
    ended = []

    async def slow_to_end():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(1)
            ended.append(True)

    await wait_at_most(patience, race(slow_to_end(), asyncio.sleep(1)))
    assert ended
