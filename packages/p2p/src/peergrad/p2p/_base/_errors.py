"""Defines the ways in which reaching or calling a peer can fail."""

from peergrad.utils import NetworkError, PeerError


class UnreachableError(NetworkError):
    """No connection could be made. The message gives each address and why it failed."""


class BrokenStreamError(NetworkError):
    """The peer reset the stream, or its connection was lost."""


class UnsupportedProtocolError(PeerError):
    """The peer is there, but does not serve that protocol, service or namespace."""


class RemoteError(PeerError):
    """The handler of a remote call raised an exception. `kind` is the name of its class."""

    def __init__(self, message: str, *, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class AdmissionError(PeerError):
    """One of two peers does not admit the other. An `Admission` raises it to give its reason."""


class RefusedError(AdmissionError):
    """A peer does not admit this node. The message says why."""


class IdentityInUseError(RefusedError):
    """Another live node has this node's key."""
