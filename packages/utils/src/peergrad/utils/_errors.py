"""Defines the error hierarchy. An error's type says whose fault it was."""

import os


class PeergradError(Exception):
    """Every error that peergrad raises on purpose derives from this one."""


class UsageError(PeergradError, ValueError):
    """The caller is at fault. Trying again with the same arguments will not help."""


class ClosedError(UsageError):
    """The object was closed before or during the call, or was never started."""


class MismatchError(UsageError):
    """What the caller brought differs from what the other peers have."""


class InternalError(PeergradError):
    """A thread or task that the object needs has died, so the object has closed itself."""


class PeerError(PeergradError):
    """Another peer is at fault."""


class ProtocolError(PeerError):
    """A peer sent something malformed, oversized or out of order."""


class NetworkError(PeergradError):
    """A peer could not be reached, or went away. Trying again may help."""


class DeadlineError(NetworkError, TimeoutError):
    """The time allowed for a call ran out."""


def describe_os_error(error: OSError) -> str:
    """Returns the system's words for a socket's error, without the details that Python adds."""
    words = os.strerror(error.errno or 0)
    is_known = error.errno and not words.startswith("Unknown error")  # It lacks Winsock's codes.
    return words if is_known else error.strerror or str(error)
