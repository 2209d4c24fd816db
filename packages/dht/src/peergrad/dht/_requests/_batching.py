"""Letting simultaneous lookups and stores share their requests."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from peergrad.dht._routing._table import Contact
from peergrad.utils import TaskOwner

Q = TypeVar("Q")
A = TypeVar("A")

MAX_KEYS_PER_REQUEST = 256
# Unless a single item is larger.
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
        self._send = send
        self._tasks = tasks
        self._size_of = size_of
        self._queues: dict[Contact, deque[tuple[Q, asyncio.Future[A | None]]]] = {}

    def submit(self, to: Contact, item: Q) -> asyncio.Future[A | None]:
        """The result is None if the peer fails. A request that is on its way is never cancelled."""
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
