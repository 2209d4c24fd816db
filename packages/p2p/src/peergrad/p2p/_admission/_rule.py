"""Defines the rules by which users say whom a node talks to."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from peergrad.p2p._base._errors import AdmissionError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.utils import UsageError

MAX_CREDENTIALS_BYTES = 2**18

PeerFilter: TypeAlias = Callable[[PeerId], bool | Awaitable[bool]]
Open: TypeAlias = Literal["open"]


@dataclass(frozen=True, kw_only=True)
class Applicant:
    """Describes a peer that a rule is asked about."""

    peer_id: PeerId
    """The handshake has proved it."""
    credentials: bytes
    """The peer's own rule shows these. They are empty if it has none."""
    now: float
    """This is Unix time, on this node's clock."""


class Admission(ABC):
    """Decides whom to admit. A node applies a rule to every connection, whichever side dialled."""

    def credentials(self) -> bytes:
        """Returns what to show other peers' rules, up to 256 KiB.

        Any of them could show it to a third, so it must be of use only with this peer's id.
        """
        return b""

    @abstractmethod
    async def check(self, applicant: Applicant) -> float | None:
        """Refuses the peer by raising `AdmissionError`, whose message the peer is told.

        It may return the seconds after which the peer must be checked again. Zero or less, like
        False, is a refusal.
        """

    def changed(self) -> None:
        """Has every connected peer checked again, and shown our credentials if those are new.

        It may be called from any thread.
        """
        for listener in list(self._listeners):
            listener()

    def add_listener(self, listener: Callable[[], object]) -> None:
        """Has `changed` call `listener`. Each node that applies the rule adds one."""
        self._listeners.append(listener)

    def remove_listener(self, listener: Callable[[], object]) -> None:
        self._listeners.remove(listener)

    def check_own_node(self, applicant: Applicant) -> None:  # noqa: B027
        """Raises if no peer with this rule would admit the node that is starting with it."""

    @cached_property
    def _listeners(self) -> list[Callable[[], object]]:
        return []  # It is made here, since a subclass need not call a constructor of ours.


class _Filter(Admission):
    """Makes a rule of a function of the peer id."""

    def __init__(self, admits: PeerFilter) -> None:
        self._admits = admits

    async def check(self, applicant: Applicant) -> None:
        answer = self._admits(applicant.peer_id)
        if not (await answer if inspect.isawaitable(answer) else answer):
            raise AdmissionError("the peer id is not among those allowed")


def is_open(admission: object) -> bool:
    return isinstance(admission, str) and admission == "open"


def as_rule(admission: object) -> Admission | None:
    if is_open(admission):
        return None
    if isinstance(admission, str):  # It is not quoted, since it may be a secret or a token.
        raise UsageError(
            'the only string that admission takes is "open"; a secret goes in secret=, '
            "and a token in TokenAdmission(token)"
        )
    if admission is None or isinstance(admission, Admission):
        return admission
    if callable(admission) and not isinstance(admission, type):
        return _Filter(admission)
    raise UsageError(
        "admission must be an Admission, such as TokenAdmission(token), a function of a "
        f'PeerId, or "open", not {type(admission).__name__}'
    )
