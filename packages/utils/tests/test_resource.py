import asyncio

import pytest

from peergrad.utils import (
    AsyncResource,
    ClosedError,
    DeadlineError,
    TaskOwner,
    UsageError,
    deadline,
)


class Thing(AsyncResource):
    def __init__(self, name, log, parent=None, *, fails=False):
        super().__init__(parent=parent)
        self.name, self.log, self.fails = name, log, fails

    async def wait_for_ever(self):
        await self._call(asyncio.Event().wait())

    async def _open(self):
        if self.fails:
            raise OSError("cannot open")

    async def _close(self):
        await asyncio.sleep(0)
        self.log.append(self.name)


async def test_children_close_first_and_only_once():
    log = []
    async with Thing("root", log) as root:
        first = await Thing("first", log, root).start()
        await Thing("grandchild", log, first).start()
        await Thing("second", log, root).start()
    await first.close()
    await root.close()
    assert log == ["second", "grandchild", "first", "root"]


@pytest.mark.logs_errors
async def test_a_child_that_fails_to_close_does_not_keep_its_parent_open(caplog):
    log = []
    async with Thing("root", log) as root:
        await Thing("child", None, root).start()
    assert log == ["root"]
    assert "closing the Thing failed" in caplog.text


async def test_a_failed_start_cleans_up():
    log = []
    thing = Thing("thing", log, fails=True)
    with pytest.raises(OSError, match="cannot open"):
        await thing.start()
    assert (thing.closed, log) == (True, ["thing"])
    with pytest.raises(UsageError, match="only once"):
        await thing.start()


async def test_calls_need_an_open_resource():
    thing = Thing("thing", [])
    with pytest.raises(ClosedError, match="start the Thing first"):
        await thing.wait_for_ever()
    await thing.start()
    call = asyncio.create_task(thing.wait_for_ever())
    await asyncio.sleep(0)
    await thing.close()
    with pytest.raises(ClosedError, match="during the call"):
        await call
    with pytest.raises(ClosedError, match="is closed"):
        await Thing("child", [], thing).start()


async def test_closing_finishes_though_its_caller_is_cancelled():
    log = []
    thing = await Thing("thing", log).start()
    closing = asyncio.create_task(thing.close())
    await asyncio.sleep(0)
    closing.cancel()
    await thing.close()
    assert log == ["thing"]


@pytest.mark.logs_errors
async def test_a_failing_task_is_logged_and_spares_the_others(caplog):
    async def fail():
        raise KeyError("a bug")

    owner = TaskOwner()
    survivor = owner.spawn(asyncio.Event().wait())
    await asyncio.wait([owner.spawn(fail())])
    assert "a bug" in caplog.text
    assert not survivor.done()
    await owner.close()
    assert survivor.cancelled()


async def test_a_deadline_claims_only_its_own_timeout():
    with pytest.raises(DeadlineError, match="inner"):
        async with deadline(1000, "outer"), deadline(0, lambda: "inner"):
            await asyncio.Future()


def test_a_call_on_another_loop_is_refused_with_no_other_complaint():
    with asyncio.Runner() as home:
        thing = home.run(Thing("thing", []).start())
        with pytest.raises(UsageError, match="another event loop"):
            asyncio.run(thing.wait_for_ever())
        home.run(thing.close())
