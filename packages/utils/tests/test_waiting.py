import _thread
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from peergrad.utils import wait_interruptibly


def test_a_signal_that_does_not_wake_the_wait_still_ends_it():
    class Interrupted(Future):
        def exception(self, timeout=None):
            # The other thread gets this lock only once we are waiting.
            with self._condition:
                pool.submit(interrupt, self._condition)
                return super().exception(timeout)

    def interrupt(condition):
        with condition:
            if not sent:
                sent.append(_thread.interrupt_main())

    sent = []
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        wait_interruptibly(Interrupted())


def test_a_future_that_failed_with_a_timeout_is_done():
    future = Future()
    future.set_exception(TimeoutError())
    assert wait_interruptibly(future) is None
