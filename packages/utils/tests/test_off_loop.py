import asyncio
import contextlib
import threading

import pytest

from peergrad.utils import enter_off_loop


async def test_it_enters_and_exits_on_one_other_thread():
    @contextlib.contextmanager
    def record_threads():
        threads = [threading.current_thread()]
        yield threads
        threads.append(threading.current_thread())

    async with enter_off_loop(record_threads()) as threads:
        pass
    assert threads[0] is threads[1] is not threading.current_thread()


async def test_many_waiters_take_a_lock_in_turn():
    lock, holders = threading.Lock(), []

    async def hold():
        async with enter_off_loop(lock):
            holders.append(1)
            await asyncio.sleep(0)
            return holders.pop() + len(holders)

    assert await asyncio.gather(*(hold() for _ in range(64))) == [1] * 64


async def test_the_manager_sees_the_exception_and_may_suppress_it():
    async with enter_off_loop(contextlib.suppress(KeyError)):
        raise KeyError
    with pytest.raises(IndexError):
        async with enter_off_loop(contextlib.suppress(KeyError)):
            raise IndexError


async def test_a_failure_to_enter_reaches_the_caller():
    with pytest.raises(FileNotFoundError):
        async with enter_off_loop(contextlib.chdir("no such folder")):
            pytest.fail("the block must not run")


@pytest.mark.parametrize("cancelled_while", ["entering", "inside"])
async def test_a_cancelled_task_releases_the_manager(cancelled_while):
    entering, may_enter, released = (threading.Event() for _ in range(3))
    inside = asyncio.Event()

    @contextlib.contextmanager
    def manager():
        entering.set()
        may_enter.wait()
        try:
            yield
        finally:
            released.set()

    async def use():
        async with enter_off_loop(manager()):
            inside.set()
            await asyncio.Future()

    task = asyncio.create_task(use())
    await asyncio.to_thread(entering.wait)
    if cancelled_while == "inside":
        may_enter.set()
        await inside.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    may_enter.set()
    assert released.wait(30)
