"""Decides whom to ask next in Kademlia's iterative search for the nodes nearest a position."""

from collections.abc import Iterable

from peergrad.dht._routing._table import Contact


class Lookup:
    """It does no I/O: the caller asks `next_contacts()`, and reports on each, until `is_done`."""

    def __init__(self, target: int, width: int, max_requests: int) -> None:
        self._max_requests = max_requests
        self._target = target
        self._width = width
        # These are keyed by the distance to the target.
        self._candidates: dict[int, Contact] = {}
        self._waiting: set[int] = set()
        self._slow: set[int] = set()
        self._answered: set[int] = set()
        self._asked: set[Contact] = set()

    @property
    def is_done(self) -> bool:
        """Tells whether the `width` nearest candidates have answered, or no more can be asked."""
        if len(self._asked) >= self._max_requests and not self._waiting:
            return True
        return self._answered.issuperset(sorted(self._candidates)[: self._width])

    def nearest(self) -> list[Contact]:
        """Returns those that answered, nearest first."""
        return [self._candidates[each] for each in sorted(self._answered)[: self._width]]

    def suggest(self, contacts: Iterable[Contact]) -> None:
        for contact in contacts:
            distance = contact.position ^ self._target
            if distance not in self._candidates and contact not in self._asked:
                self._candidates[distance] = contact

    def next_contacts(self) -> list[Contact]:
        contacts = []
        for distance in sorted(self._candidates.keys() - self._slow)[: self._width]:
            is_new = distance not in self._waiting and distance not in self._answered
            if is_new and len(self._asked) < self._max_requests:
                contacts.append(contact := self._candidates[distance])
                self._asked.add(contact)
                self._waiting.add(distance)
        assert self._waiting.isdisjoint(self._answered)
        return contacts

    def answered(self, contact: Contact) -> None:
        self._answered.add(distance := self._stop_waiting(contact))
        self._candidates[distance] = contact

    def failed(self, contact: Contact) -> None:
        """Drops a node that failed, or that answered and is of no use as a replica."""
        del self._candidates[self._stop_waiting(contact)]

    def time_passed(self) -> None:
        """The requests now under way stop holding back others, though they are still awaited."""
        self._slow |= self._waiting

    def _stop_waiting(self, contact: Contact) -> int:
        distance = contact.position ^ self._target
        self._waiting.discard(distance)
        self._slow.discard(distance)
        return distance
