"""Defines the seams through which protocol code reaches time, chance and threads."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from random import Random, SystemRandom
from typing import Protocol, TypeAlias, TypeVar

T = TypeVar("T")

Clock: TypeAlias = Callable[[], float]
"""It returns monotonic seconds. Only differences mean anything, and only on this peer."""


class Offload(Protocol):
    """Runs a blocking function without stalling the event loop."""

    def __call__(self, function: Callable[[], T], /) -> Awaitable[T]: ...


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Holds one peer's clock, randomness and worker threads. The defaults are the real ones.

    Sleeps and timeouts come from the running event loop, so `clock` must keep pace with it.
    Keys are drawn from `random`: pass a seeded generator only in tests.
    """

    clock: Clock = time.monotonic
    wall_clock: Callable[[], float] = time.time
    """It gives Unix time, for tokens and DHT versions. Only tokens need peers to agree on it."""
    random: Random = field(default_factory=SystemRandom)
    offload: Offload = field(default_factory=lambda: asyncio.to_thread)
