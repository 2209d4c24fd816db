"""Keeps the optimizers of one loop, such as a GAN's two, from waiting for each other.

One peer may call a step of the first run just as another calls a step of the second. Each would
then wait for the other, who cannot come. So one of them leaves its round to go on in the
background, and returns to its loop, which brings it to the other run.
"""

import threading
import weakref

from peergrad.optim._step._driver import StepDriver

# After this long we give way whatever the runs are called, since the other peer has not.
PATIENCE_SECONDS = 1.0


class _Loop(threading.local):
    """This has the drivers of the optimizers that one thread has built or stepped."""

    def __init__(self) -> None:
        self.drivers: weakref.WeakSet[StepDriver] = weakref.WeakSet()


_loop = _Loop()


def siblings_of(driver: StepDriver) -> list[StepDriver]:
    """Notes that this thread uses `driver`, and returns those that it uses in other runs."""
    _loop.drivers.add(driver)
    others = (each for each in _loop.drivers if each.run_id != driver.run_id)
    return [each for each in others if each.is_on_this_thread and not each.service.closed]


def should_give_way(driver: StepDriver, sibling: StepDriver) -> bool:
    """Of two peers that wait for each other, the one in the run with the later name goes first."""
    if (waited := driver.seconds_without_group) is None:
        return False
    if waited < PATIENCE_SECONDS:
        return sibling.run_id < driver.run_id and sibling.is_awaited
    return sibling.is_awaited or sibling.has_finished_round
