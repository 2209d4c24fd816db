from concurrent.futures import ThreadPoolExecutor

import pytest

from peergrad.utils import ThreadOwner, UsageError


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_an_object_belongs_to_the_first_thread_that_asks():
    owner = ThreadOwner()
    assert owner.is_current()
    assert not on_another_thread(owner.is_current)
    assert owner.is_current()


def test_another_thread_can_take_over_only_between_calls():
    owner = ThreadOwner()

    def call():
        with owner.take_over("Optimizer"):
            return owner.is_current()

    with owner.take_over("Optimizer"):
        assert call()
        with pytest.raises(UsageError, match="another thread is in a call on this Optimizer"):
            on_another_thread(call)
    assert on_another_thread(call)
    assert not owner.is_current()
