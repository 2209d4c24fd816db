"""Kademlia's iterative search for the nodes nearest to a position."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable, Iterable

from peergrad.dht._routing import Contact

# A search of a million nodes takes under a hundred. Broken peers could feed one for ever.
MAX_REQUESTS = 512
# After this long, a request stops holding back the others, though its answer is still awaited.
SLOW_SECONDS = 1.0


async def look_up(
    target: int,
    start: Iterable[Contact],
    ask: Callable[[Contact], Awaitable[Iterable[Contact] | None]],
    width: int,
) -> list[Contact]:
    """Returns the `width` nearest nodes that answer, nearest first.

    `ask` returns the contacts that a node suggests, or None if it is of no use as a replica.
    """
    candidates = {contact.position ^ target: contact for contact in start}
    asked: set[int] = set()
    answered: set[int] = set()
    slow: set[int] = set()
    running: dict[asyncio.Task[None], int] = {}

    async def visit(distance: int) -> None:
        suggestions = await ask(candidates[distance])
        slow.discard(distance)
        if suggestions is None:
            del candidates[distance]
            return
        answered.add(distance)
        for contact in suggestions:
            if contact.position ^ target not in asked:
                candidates.setdefault(contact.position ^ target, contact)

    async with asyncio.TaskGroup() as group:
        while not answered.issuperset(heapq.nsmallest(width, candidates)):
            for distance in heapq.nsmallest(width, candidates.keys() - slow):
                if distance not in asked and len(asked) < MAX_REQUESTS:
                    asked.add(distance)
                    running[group.create_task(visit(distance))] = distance
            if not running:
                break
            done, _ = await asyncio.wait(
                running, timeout=SLOW_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                del running[task]
            if not done:
                slow.update(running.values())
        for task in running:
            task.cancel()
    return [candidates[distance] for distance in heapq.nsmallest(width, answered)]
