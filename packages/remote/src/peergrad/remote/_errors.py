"""These errors end a call. An error in a served module is a `peergrad.p2p.RemoteError`."""

from peergrad.utils import NetworkError, UsageError


class NoServerError(NetworkError):
    """Nobody serves the name, or no server that could take the call has answered."""


class TooFewExpertsError(NetworkError):
    """A token has fewer answers than it needs. The message says what became of its experts."""


class StageError(UsageError):
    """A pipeline's stage, or its loss or optimizer, has raised. That error is the `__cause__`."""
