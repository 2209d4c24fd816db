"""These errors end a call. An error in the module itself is a `peergrad.p2p.RemoteError`."""

from peergrad.utils import NetworkError


class NoServerError(NetworkError):
    """Nobody serves the name, or no server that could take the call has answered."""


class TooFewExpertsError(NetworkError):
    """A token has fewer answers than it needs. The message says what became of its experts."""
