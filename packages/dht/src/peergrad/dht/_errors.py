"""Defines the ways in which the table can refuse a call."""

from peergrad.utils import PeerError, UsageError


class StorageFullError(PeerError):
    """No replica has room for the record."""


class InvalidRecordError(UsageError):
    """A validator, here or on the replicas, does not accept the record."""


class AmbiguousOwnerError(PeerError):
    """Several peers own a record under one key, and the read named none of them."""
