"""The contacts that have stopped answering, and when each is worth another try."""

import copy
from dataclasses import dataclass

from peergrad.dht._routing._table import Contact
from peergrad.p2p import RefusedError
from peergrad.utils import Clock, ExpiringStore

FIRST_PAUSE_SECONDS = 5.0
LAST_PAUSE_SECONDS = 60.0
MAX_BACKOFFS = 1024
# A lost member of our table may be the way back to the other side of a partition. Any other
# contact matters only while others go on suggesting it.
MEMBER_SECONDS = 24 * 3600.0
STRANGER_SECONDS = 1800.0


@dataclass
class Backoff:
    contact: Contact
    was_member: bool
    error: Exception
    since: float
    pause: float = 0.0
    retry_at: float = 0.0


class BackoffTable:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._backoffs: ExpiringStore[Contact, Backoff] = ExpiringStore(
            max_size=MAX_BACKOFFS, clock=clock
        )

    def get(self, contact: Contact) -> Backoff | None:
        return self._backoffs.get(contact)

    def add(self, contact: Contact, error: Exception, *, was_member: bool) -> None:
        error = copy.copy(error)  # Without its traceback, which holds the whole request.
        if (backoff := self.get(contact)) is None:
            backoff = Backoff(contact, was_member, error, self._clock())
            ttl = MEMBER_SECONDS if was_member else STRANGER_SECONDS
            self._backoffs.set(contact, backoff, ttl=ttl)
        backoff.error = error
        self.postpone(backoff)

    def postpone(self, backoff: Backoff) -> None:
        """Starts a longer pause, unless one is running: a burst of failures counts as one."""
        if self.is_due(backoff) or not backoff.pause:
            backoff.pause = min(max(2 * backoff.pause, FIRST_PAUSE_SECONDS), LAST_PAUSE_SECONDS)
            backoff.retry_at = self._clock() + backoff.pause

    def remove(self, contact: Contact) -> None:
        self._backoffs.pop(contact)

    def is_due(self, backoff: Backoff) -> bool:
        return self._clock() >= backoff.retry_at

    def lost_members(self, *, within: float = MEMBER_SECONDS) -> list[Backoff]:
        """The most recently lost first."""
        backoffs, since = reversed(self._backoffs.items()), self._clock() - within
        return [each for _, each in backoffs if each.was_member and each.since >= since]

    def make_all_due(self) -> None:
        """Makes all due, for when the network seems to be back."""
        for _, backoff in self._backoffs.items():
            backoff.retry_at = self._clock()

    def refusal(self, kind: type[RefusedError] = RefusedError) -> RefusedError | None:
        errors = (backoff.error for _, backoff in self._backoffs.items())
        return next((copy.copy(error) for error in errors if isinstance(error, kind)), None)
