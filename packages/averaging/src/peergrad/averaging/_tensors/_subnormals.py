"""Every peer must get the same bits, though some may use `torch.set_flush_denormal`."""

import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def keeping_subnormals(function: Callable[[], T]) -> T:
    """Calls `function` where the CPU does not flush subnormal numbers to zero."""
    if sys.float_info.min / 2 > 0:
        return function()
    # The mode belongs to a thread, and torch's workers keep that of the thread that started them.
    # So switching it off here would not reach them, while a new thread gets new workers.
    with ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(False,)) as thread:
        return thread.submit(contextvars.copy_context().run, function).result()
