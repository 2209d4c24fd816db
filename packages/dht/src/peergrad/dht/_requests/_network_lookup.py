"""Runs a `Lookup` over the network."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._keys import parse_position
from peergrad.dht._requests._requester import QueryResult, Requester
from peergrad.dht._routing._lookup import Lookup
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import BUCKET_SIZE, Contact
from peergrad.dht._wire_pb2 import Query
from peergrad.p2p import PeerId

OnAnswer: TypeAlias = Callable[[QueryResult], Awaitable[bool]]
"""It returns True to end the search."""


class NetworkLookup:
    """Runs once. `width` is how many of the nearest nodes must answer."""

    def __init__(
        self,
        neighbours: Neighbours,
        requester: Requester,
        query: Query,
        width: int,
        limits: DHTLimits,
    ) -> None:
        self._limits = limits
        self._neighbours = neighbours
        self._requester = requester
        self._query = query
        self._target = parse_position(query.position)
        self._lookup = Lookup(self._target, width, limits.max_requests_per_lookup)
        self._left_out = {neighbours.us.position}
        self._requests: dict[Contact, asyncio.Future[QueryResult | None]] = {}
        self._suspects: list[Contact] = []
        self._events: asyncio.Queue[Contact | None] = asyncio.Queue()  # None marks the timer.
        self._timer: asyncio.TimerHandle | None = None

    def count_us(self) -> None:
        """Makes this node one of the nearest, if it is."""
        self._lookup.answered(self._neighbours.us)

    def leave_out(self, peer_id: PeerId) -> None:
        self._left_out.add(Contact.of(peer_id).position)

    async def run(
        self,
        on_answer: OnAnswer | None = None,
        *,
        via: Sequence[Contact] | None = None,
        is_patient: bool = True,
    ) -> list[Contact]:
        """Returns the nearest nodes that answered.

        It starts from the table, or else only from `via`. Those are asked whatever their past, and
        if it `is_patient`, awaited like any other.
        """
        table = self._neighbours.table
        self._suggest(table.nearest(self._target, BUCKET_SIZE) if via is None else via)
        try:
            while not self._lookup.is_done:
                if not self._ask_next(via or (), is_patient):
                    continue
                if (contact := await self._events.get()) is None:
                    self._lose_patience()
                    continue
                answer = self._take_answer(contact)
                if answer and on_answer and await on_answer(answer):
                    break
        finally:
            if self._timer is not None:
                self._timer.cancel()
        return self._lookup.nearest()

    def _ask_next(self, via: Sequence[Contact], is_patient: bool) -> bool:
        """Returns False if a contact was passed over, so that there may be others to ask."""
        backoffs, all_asked = self._neighbours.backoffs, True
        for contact in self._lookup.next_contacts():
            backoff = backoffs.get(contact)
            if backoff and contact not in via and not backoffs.is_due(backoff):
                self._lookup.failed(contact)
                all_asked = False
                continue
            if backoff and not (is_patient and contact in via):
                backoffs.postpone(backoff)
                self._suspects.append(contact)
            request = self._requests[contact] = self._requester.ask(contact, self._query)
            request.add_done_callback(partial(self._arrived, contact))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(
                self._limits.slow_answer_seconds, self._events.put_nowait, None
            )
        return all_asked

    def _arrived(self, contact: Contact, _: object) -> None:
        self._events.put_nowait(contact)

    def _take_answer(self, contact: Contact) -> QueryResult | None:
        if (request := self._requests.pop(contact, None)) is None:
            return None  # It was given up.
        answer = request.result()
        if answer and answer.sender:
            self._lookup.answered(answer.sender)
        else:
            self._lookup.failed(contact)
        if answer:
            self._suggest(answer.nearest)
        return answer

    def _lose_patience(self) -> None:
        self._timer = None
        self._lookup.time_passed()
        for contact in self._suspects:
            if self._requests.pop(contact, None):
                self._lookup.failed(contact)
        self._suspects.clear()

    def _suggest(self, contacts: Iterable[Contact]) -> None:
        self._lookup.suggest(each for each in contacts if each.position not in self._left_out)
