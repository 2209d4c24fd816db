"""The death of a vital task reaches every caller, and no wait is silent."""

import asyncio
import logging

import pytest

from peergrad.utils import AsyncResource, ClosedError, InternalError, TaskOwner, WaitNotice

logger = logging.getLogger("peergrad.test")


class Fatal(BaseException):
    pass


class Worker(AsyncResource):
    """It needs one task, which ends as `ending` does."""

    async def wait_for_ever(self):
        await self._call(asyncio.Event().wait())

    async def _open(self):
        self.ending = asyncio.Future()
        self.task = self._tasks.spawn_vital(self._work())

    async def _work(self):
        await self.ending

    async def _close(self):
        pass


async def begin_call(worker):
    call = asyncio.create_task(worker.wait_for_ever())
    await asyncio.sleep(1)
    return call


@pytest.mark.logs_errors
@pytest.mark.parametrize("cause", [KeyError("a bug"), Fatal("a bug"), None])
async def test_a_vital_task_that_dies_ends_all_calls_on_what_was_built_on_it(sim, cause):
    async with Worker() as root:
        failing, sibling = await Worker(parent=root).start(), await Worker(parent=root).start()
        child = await Worker(parent=failing).start()
        calls = [await begin_call(each) for each in (failing, child)]
        if cause is None:
            failing.task.cancel()
        else:
            failing.ending.set_exception(cause)
        text = r"Worker\._work was cancelled" if cause is None else r"Worker\._work raised .*a bug"
        for call in *calls, failing.wait_closed(), failing.wait_for_ever(), child.wait_for_ever():
            with pytest.raises(InternalError, match=text) as caught:
                await call
            assert caught.value.__cause__ is cause
        assert [each.closed for each in (failing, child, root, sibling)] == [True] * 2 + [False] * 2


@pytest.mark.parametrize("how", ["return", "cancel"])
async def test_a_vital_task_may_end_on_purpose(sim, how):
    async with Worker() as worker:
        call = await begin_call(worker)
        if how == "return":
            worker.ending.set_result(None)
        else:
            worker._tasks.cancel(worker.task)
        await asyncio.sleep(1)
        assert (worker.task.done(), call.done()) == (True, False)
    with pytest.raises(ClosedError):
        await call


@pytest.mark.logs_errors
async def test_a_vital_callback_that_raises_fails_its_owner(sim):
    owner = TaskOwner()
    asyncio.get_running_loop().call_later(1, owner.call_vital, int, "one")
    with pytest.raises(InternalError, match="int raised ValueError"):
        await owner.run(asyncio.Event().wait())


def test_a_loop_that_ends_with_an_open_resource_logs_nothing(caplog):
    asyncio.run(Worker().start())
    assert caplog.messages == []


async def test_waiters_share_a_notice_which_ends_with_the_last(sim, caplog):
    notice = WaitNotice(logger, lambda: f"waiting at {sim.now:g}")

    async def wait(seconds):
        with notice:
            await asyncio.sleep(seconds)

    await asyncio.gather(wait(10), wait(70), wait(40))
    await asyncio.sleep(100)
    assert caplog.record_tuples == [
        ("peergrad.test", logging.WARNING, f"waiting at {seconds}") for seconds in (30, 60)
    ]


async def test_closing_names_a_task_that_outlasts_its_cancellation(sim, caplog):
    async def stubborn():
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(70)

    owner = TaskOwner()
    owner.spawn(stubborn())
    await asyncio.sleep(1)
    await owner.close()
    assert [each.endswith("stubborn") for each in caplog.messages] == [True, True]
