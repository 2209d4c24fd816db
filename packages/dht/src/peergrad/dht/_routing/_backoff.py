"""The contacts that have stopped answering, and when each is worth another try."""

import copy
from dataclasses import dataclass

from peergrad.dht._routing._table import Contact
from peergrad.p2p import RefusedError
from peergrad.utils import Clock, ExpiringStore

FIRST_PAUSE_SECONDS = 5.0
LAST_PAUSE_SECONDS = 60.0
MAX_ABSENCES = 1024
# A lost member of our table may be the way back to the other side of a partition. Any other
# contact matters only while others go on suggesting it.
MEMBER_SECONDS = 24 * 3600.0
STRANGER_SECONDS = 1800.0


@dataclass
class Absence:
    contact: Contact
    was_member: bool
    error: Exception
    since: float
    pause: float = 0.0
    retry_at: float = 0.0


class Absences:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._absences: ExpiringStore[Contact, Absence] = ExpiringStore(
            max_size=MAX_ABSENCES, clock=clock
        )

    def get(self, contact: Contact) -> Absence | None:
        return self._absences.get(contact)

    def add(self, contact: Contact, error: Exception, *, was_member: bool) -> None:
        error = copy.copy(error)  # Without its traceback, which holds the whole request.
        if (absence := self.get(contact)) is None:
            absence = Absence(contact, was_member, error, self._clock())
            ttl = MEMBER_SECONDS if was_member else STRANGER_SECONDS
            self._absences.set(contact, absence, ttl=ttl)
        absence.error = error
        self.postpone(absence)

    def postpone(self, absence: Absence) -> None:
        """Starts a longer pause, unless one is running: a burst of failures counts as one."""
        if self.is_due(absence) or not absence.pause:
            absence.pause = min(max(2 * absence.pause, FIRST_PAUSE_SECONDS), LAST_PAUSE_SECONDS)
            absence.retry_at = self._clock() + absence.pause

    def remove(self, contact: Contact) -> None:
        self._absences.pop(contact)

    def is_due(self, absence: Absence) -> bool:
        return self._clock() >= absence.retry_at

    def lost_members(self, *, within: float = MEMBER_SECONDS) -> list[Absence]:
        """The most recently lost first."""
        absences, since = reversed(self._absences.items()), self._clock() - within
        return [each for _, each in absences if each.was_member and each.since >= since]

    def forgive(self) -> None:
        """Makes all due, for when the network seems to be back."""
        for _, absence in self._absences.items():
            absence.retry_at = self._clock()

    def refusal(self, kind: type[RefusedError] = RefusedError) -> RefusedError | None:
        errors = (absence.error for _, absence in self._absences.items())
        return next((copy.copy(error) for error in errors if isinstance(error, kind)), None)
