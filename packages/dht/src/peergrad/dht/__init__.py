"""A Kademlia distributed hash table with subkeys and lifetimes."""

from peergrad.dht._blocking import DHT
from peergrad.dht._dht import AsyncDHT, Record, StorageFullError
from peergrad.dht._keys import Key

__all__ = ["DHT", "AsyncDHT", "Key", "Record", "StorageFullError"]
