"""Keeps the optimizers of one loop, such as a GAN's two, from waiting for each other.

One peer may call a step of the first run just as another calls a step of the second. Each would
then wait for the other, who cannot come. So one of them leaves its round to go on in the
background, and returns to its loop, which brings it to the other run.
"""

import threading
import weakref

from peergrad.optim._step._driver import StepDriver

# An optimizer is no longer part of a loop that has made this many other calls without it.
MAX_CALLS_APART = 100


class _Loop(threading.local):
    """This has the optimizers that one thread steps, each with the number of its latest call."""

    def __init__(self) -> None:
        self.calls = 0
        self.latest: weakref.WeakKeyDictionary[StepDriver, int] = weakref.WeakKeyDictionary()


_loop = _Loop()


def note_step(driver: StepDriver) -> list[StepDriver]:
    """Returns the drivers of other runs that this thread has stepped of late."""
    _loop.latest[driver] = _loop.calls = _loop.calls + 1
    return [
        each
        for each, call in _loop.latest.items()
        if each.run_id != driver.run_id and _loop.calls - call <= MAX_CALLS_APART
    ]


def should_give_way(driver: StepDriver, sibling: StepDriver) -> bool:
    """Of two peers that wait for each other, the one in the run with the later name gives way."""
    if sibling.service.closed or not driver.is_waiting_for_group:
        return False
    return sibling.has_work_waiting or (sibling.run_id < driver.run_id and sibling.is_called)
