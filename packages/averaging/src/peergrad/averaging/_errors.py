"""These errors end a round or a download. After each, the tensors are as they were."""

from collections.abc import Mapping

from peergrad.p2p import PeerId
from peergrad.utils import DeadlineError, NetworkError, PeerError, UsageError


class RoundFailedError(NetworkError):
    """Round after round was aborted. The message gives the reason."""


class RoundTimeoutError(DeadlineError):
    """`timeout` ran out. The message says what the call was waiting for.

    `round_id` is None if our values went into no result. Otherwise we had done our part of that
    round, and the others may have committed it.
    """

    def __init__(self, message: str, *, round_id: str | None = None) -> None:
        super().__init__(message)
        self.round_id = round_id


class NoContributorsError(UsageError):
    """Every member had a weight of zero, or values that are not finite, so there is no mean."""


class CodecError(UsageError):
    """A codec or a choice of codec raised, or returned the wrong thing."""


class NoStateError(PeerError):
    """No donor had a state for the request, or all failed. The message says what each did.

    `declined` has the reason of each donor that has only declined, and is worth asking again.
    """

    def __init__(self, message: str, *, declined: Mapping[PeerId, str] | None = None) -> None:
        super().__init__(message)
        self.declined = dict(declined or {})


class DeclinedError(PeerError):
    """A donor's `provide` raises this to say why it cannot give its state just now."""


class AllReduceError(Exception):
    """It aborts one attempt, and never reaches the caller. `culprit` is alive, but broken."""

    def __init__(self, reason: str, culprit: PeerId | None = None) -> None:
        super().__init__(reason)
        self.culprit = culprit
