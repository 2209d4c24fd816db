"""Simulates worker threads on the loop, since the clock must not jump while one is busy."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from random import Random
from typing import TypeVar

T = TypeVar("T")


async def run_as_worker(function: Callable[[], T], max_seconds: float, random: Random) -> T:
    """Takes a random time of up to `max_seconds`, and calls `function` at some moment of it."""
    if not max_seconds:
        await asyncio.sleep(0)
        return function()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    # The margins keep the two timers apart, so that the work is done before the wait ends.
    seconds = max_seconds * random.uniform(0.01, 1)
    asyncio.get_running_loop().call_later(seconds * random.uniform(0, 0.99), run)
    await asyncio.sleep(seconds)
    return outcome.result(timeout=0)
