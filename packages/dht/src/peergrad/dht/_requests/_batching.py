"""Lets simultaneous lookups and stores share their requests."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, Generic, TypeVar

from peergrad.dht._routing._table import Contact
from peergrad.dht._serving._service import MAX_KEYS_PER_REQUEST
from peergrad.utils import TaskOwner, ThreadOwner

Q = TypeVar("Q")
A = TypeVar("A")
T = TypeVar("T")

# Only a batch of a single item may be larger.
MAX_BATCH_BYTES = 2**20


class Batcher(Generic[Q, A]):
    """Sends together whatever is submitted for one peer within one turn of the loop.

    `send` returns the answers to the first items of a batch, or none if the peer has failed.
    """

    def __init__(
        self,
        send: Callable[[Contact, list[Q]], Awaitable[Sequence[A]]],
        tasks: TaskOwner,
        size_of: Callable[[Q], int] = lambda _: 0,
    ) -> None:
        self._owner = ThreadOwner()
        self._send = send
        self._tasks = tasks
        self._size_of = size_of
        self._queues: dict[Contact, deque[tuple[Q, asyncio.Future[A | None]]]] = {}

    def submit(self, to: Contact, item: Q) -> asyncio.Future[A | None]:
        """The result is None if the peer fails. A request that is on its way is never cancelled."""
        assert self._owner.is_current()
        if to not in self._queues:
            self._tasks.spawn(self._drain(to))
            self._queues[to] = deque()
        future: asyncio.Future[A | None] = asyncio.get_running_loop().create_future()
        self._queues[to].append((item, future))
        return future

    async def _drain(self, to: Contact) -> None:
        queue = self._queues.pop(to)
        try:
            while queue and (answers := await self._send(to, self._next_batch(queue))):
                for answer in answers:
                    _settle(queue.popleft()[1], answer)
        finally:
            for _, future in queue:
                _settle(future, None)

    def _next_batch(self, queue: deque[tuple[Q, asyncio.Future[A | None]]]) -> list[Q]:
        batch: list[Q] = []
        size = 0
        for item, _ in queue:
            size += self._size_of(item)
            if batch and (len(batch) == MAX_KEYS_PER_REQUEST or size > MAX_BATCH_BYTES):
                break
            batch.append(item)
        return batch


def _settle(future: asyncio.Future[A], result: A) -> None:
    if not future.done():
        future.set_result(result)


def in_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yields as many items at a time as can share one request."""
    for start in range(0, len(items), MAX_KEYS_PER_REQUEST):
        yield items[start : start + MAX_KEYS_PER_REQUEST]


async def together(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Works like `asyncio.gather`, but a failure ends the others before it is raised."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
