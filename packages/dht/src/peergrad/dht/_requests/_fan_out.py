"""Working on many keys at once."""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from peergrad.dht._requests._batching import MAX_KEYS_PER_REQUEST

T = TypeVar("T")


def in_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """As many at a time as can share one request."""
    for start in range(0, len(items), MAX_KEYS_PER_REQUEST):
        yield items[start : start + MAX_KEYS_PER_REQUEST]


async def together(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure ends the others before it is raised."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
