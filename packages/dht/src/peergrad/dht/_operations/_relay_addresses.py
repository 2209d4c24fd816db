"""Finds a peer that is in nobody's table, since it can be reached only through relays."""

import asyncio
import contextlib
import logging

from peergrad.dht._limits import DHTLimits
from peergrad.dht._operations._reader import ReadOptions, RecordReader
from peergrad.dht._operations._writer import Change, RecordWriter
from peergrad.dht._records._keys import PLAIN, encode_key
from peergrad.dht._routing._table import MAX_ADDRESSES
from peergrad.dht._wire_pb2 import Query
from peergrad.p2p import Address, AsyncNode, PeerId, Reachability
from peergrad.utils import NetworkError, PeergradError, TaskOwner, serialize

logger = logging.getLogger("peergrad.dht")


class RelayAddressRecords:
    """Such a peer keeps its addresses in a record that it owns."""

    def __init__(
        self,
        node: AsyncNode,
        reader: RecordReader,
        writer: RecordWriter,
        tasks: TaskOwner,
        limits: DHTLimits,
    ) -> None:
        self._limits = limits
        self._node = node
        self._reader = reader
        self._writer = writer
        self._tasks = tasks
        self._publishing: asyncio.Task[None] | None = None

    def follow_node(self) -> None:
        if self._publishing is not None:
            self._tasks.cancel(self._publishing)
        addresses = self._node.addresses
        if self._node.reachability != Reachability.DIRECT and any(a.relay for a in addresses):
            self._publishing = self._tasks.spawn_vital(self._keep_published(addresses))

    async def find(self, peer_id: PeerId) -> tuple[Address, ...]:
        how = ReadOptions(Query.VALUE, owner=peer_id, first_answer=False, max_age=0)
        with contextlib.suppress(NetworkError):
            record = (await self._reader.read(_key_of(peer_id), how)).get(PLAIN)
            if record and isinstance(record.value, list):
                encoded = [each for each in record.value[:MAX_ADDRESSES] if type(each) is bytes]
                return Address.decode_all(encoded, peer_id)
        return ()

    async def _keep_published(self, addresses: tuple[Address, ...]) -> None:
        value = serialize([bytes(each.with_peer(None)) for each in addresses[:MAX_ADDRESSES]])
        key, retry = _key_of(self._node.peer_id), self._limits.relay_addresses_retry_seconds
        ttl = self._limits.relay_addresses_ttl_seconds
        change = Change(key=key, subkey=PLAIN, value=value, ttl=ttl, owned=True)
        while True:
            try:
                await self._writer.write([change])
            except PeergradError as error:
                logger.debug("cannot publish this node's addresses: %s", error)
                await asyncio.sleep(retry)
                retry = min(2 * retry, ttl / 3)
            else:
                await asyncio.sleep(ttl / 3)
                retry = self._limits.relay_addresses_retry_seconds


def _key_of(peer_id: PeerId) -> bytes:
    return encode_key(("peergrad/addresses", bytes(peer_id)))
