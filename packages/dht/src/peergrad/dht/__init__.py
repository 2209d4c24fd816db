"""Runs a Kademlia distributed hash table with subkeys, lifetimes and owned records."""

from peergrad.dht._api._blocking import DHT
from peergrad.dht._api._dht import AsyncDHT
from peergrad.dht._command import configure_seed_command
from peergrad.dht._errors import AmbiguousOwnerError, InvalidRecordError, StorageFullError
from peergrad.dht._records._keys import Key
from peergrad.dht._records._record import Record
from peergrad.dht._records._schema import SchemaValidator
from peergrad.dht._records._validation import Candidate, Validator

__all__ = [
    "DHT",
    "AmbiguousOwnerError",
    "AsyncDHT",
    "Candidate",
    "InvalidRecordError",
    "Key",
    "Record",
    "SchemaValidator",
    "StorageFullError",
    "Validator",
    "configure_seed_command",
]
