"""Remembers the contacts that have stopped answering, and when each is worth another try."""

import copy
import math
from dataclasses import dataclass

from peergrad.dht._limits import DHTLimits
from peergrad.dht._routing._table import Contact
from peergrad.p2p import RefusedError
from peergrad.utils import Clock, ExpiringStore


@dataclass
class Backoff:
    """Records why a contact failed, and how long it is left alone."""

    contact: Contact
    was_member: bool
    error: Exception
    since: float
    pause: float = 0.0
    retry_at: float = 0.0


class BackoffTable:
    """Keeps an exponential backoff for each failed contact, until it answers or is forgotten."""

    def __init__(self, clock: Clock, limits: DHTLimits) -> None:
        self._limits = limits
        self._clock = clock
        self._backoffs: ExpiringStore[Contact, Backoff] = ExpiringStore(
            max_size=limits.max_backoffs, clock=clock
        )

    def get(self, contact: Contact) -> Backoff | None:
        return self._backoffs.get(contact)

    def add(self, contact: Contact, error: Exception, *, was_member: bool) -> None:
        error = copy.copy(error)  # Without its traceback, which holds the whole request.
        if (backoff := self.get(contact)) is None:
            backoff = Backoff(contact, was_member, error, self._clock())
            ttl = (
                self._limits.lost_member_seconds
                if was_member
                else self._limits.lost_stranger_seconds
            )
            self._backoffs.set(contact, backoff, ttl=ttl)
        backoff.error = error
        self.postpone(backoff)

    def postpone(self, backoff: Backoff) -> None:
        """Starts a longer pause, unless one is running: failures close together count as one."""
        if self.is_due(backoff) or not backoff.pause:
            backoff.pause = min(
                max(2 * backoff.pause, self._limits.first_backoff_seconds),
                self._limits.last_backoff_seconds,
            )
            backoff.retry_at = self._clock() + backoff.pause

    def remove(self, contact: Contact) -> None:
        self._backoffs.pop(contact)

    def is_due(self, backoff: Backoff) -> bool:
        return self._clock() >= backoff.retry_at

    def lost_members(self, *, within: float = math.inf) -> list[Backoff]:
        """Returns those that were in the routing table, the most recently lost first."""
        backoffs, since = reversed(self._backoffs.items()), self._clock() - within
        return [each for _, each in backoffs if each.was_member and each.since >= since]

    def make_all_due(self) -> None:
        """Ends every pause, for when the network seems to be back."""
        for _, backoff in self._backoffs.items():
            backoff.retry_at = self._clock()

    def refusal(self, kind: type[RefusedError] = RefusedError) -> RefusedError | None:
        errors = (backoff.error for _, backoff in self._backoffs.items())
        return next((copy.copy(error) for error in errors if isinstance(error, kind)), None)
