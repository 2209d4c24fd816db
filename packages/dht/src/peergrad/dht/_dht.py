"""Storing and reading records."""

import asyncio
from dataclasses import dataclass
from typing import Any, Unpack

from peergrad.dht._entry import MAX_TTL_SECONDS, MAX_VALUE_BYTES, Entry
from peergrad.dht._keys import PLAIN, Key, decode_subkey, encode_key, encode_subkey, position_of
from peergrad.dht._overlay import Found, Overlay
from peergrad.dht._storage import MAX_BYTES_A_KEY
from peergrad.dht._wire_pb2 import FindRequest, StoreReply
from peergrad.p2p import Address, Addresses, AsyncNode, NodeOptions, PeerId, UnreachableError
from peergrad.utils import (
    AsyncResource,
    PeerError,
    UsageError,
    deserialize,
    require_number,
    serialize,
)

DEFAULT_TTL_SECONDS = 60.0
# The table is refreshed soon after joining, when peers that started together may have missed
# each other, and then ever more rarely.
FIRST_REFRESH_SECONDS = 2.0
LAST_REFRESH_SECONDS = 600.0


class StorageFullError(PeerError):
    """No replica has room for the record."""


@dataclass(frozen=True, kw_only=True)
class Record:
    value: Any
    ttl: float
    """The seconds that the record had left when it was read."""


class AsyncDHT(AsyncResource):
    """A node of the table, on the running event loop. Once started, it has joined.

    Give it a started `node` to share, or `AsyncNode`'s arguments to have one of its own.

    Each key has a plain value and any number of subkeys, all independent of each other. A write
    replaces the writes to the same slot that came before it, whatever their lifetimes.
    """

    def __init__(
        self,
        initial_peers: Addresses = (),
        *,
        node: AsyncNode | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        check_node_arguments(node, AsyncNode, initial_peers, options)
        super().__init__(parent=node)
        self._owns_node = node is None
        self._node = node or AsyncNode(initial_peers, **options)
        self._overlay = Overlay(self._node, self._tasks)
        self._serving = False
        self._last_version = 0

    @property
    def node(self) -> AsyncNode:
        return self._node

    @property
    def peer_id(self) -> PeerId:
        return self._node.peer_id

    @property
    def addresses(self) -> tuple[Address, ...]:
        """What another peer passes as `initial_peers` to join through this one."""
        return self._node.addresses

    async def store(
        self, key: Key, value: Any, *, ttl: float = DEFAULT_TTL_SECONDS, subkey: Key | None = None
    ) -> bool:
        """Stores `value` for `ttl` seconds. Returns False if a simultaneous write won instead."""
        if require_number("ttl", ttl) > MAX_TTL_SECONDS:
            raise UsageError(f"ttl must be at most {MAX_TTL_SECONDS:,.0f} s (30 days), not {ttl!r}")
        data = serialize(value, max_bytes=MAX_VALUE_BYTES)
        return await self._call(self._write(key, subkey, data, float(ttl)))

    async def withdraw(self, key: Key, *, subkey: Key | None = None) -> bool:
        """Ends a record's life now. Returns False if a simultaneous write won instead."""
        return await self._call(self._write(key, subkey, b"", 0))

    async def get(self, key: Key) -> Record | None:
        """The newest plain value of `key` on its replicas."""
        return (await self._call(self._read(key, FindRequest.VALUE))).get(PLAIN)

    async def get_subkeys(self, key: Key) -> dict[Key, Record]:
        """The newest value of each subkey of `key`, merged over its replicas."""
        records = await self._call(self._read(key, FindRequest.SUBKEYS))
        return {decode_subkey(subkey): record for subkey, record in records.items()}

    async def _open(self) -> None:
        self._node.serve(self._overlay.service)
        self._serving = True
        if self._owns_node:
            await self._node.start()
        await self._overlay.join()
        self._tasks.spawn(self._keep_fresh())

    async def _close(self) -> None:
        if self._owns_node:
            await self._node.close()
        elif self._serving:
            await self._node.stop_serving(self._overlay.service)

    async def _keep_fresh(self) -> None:
        pause = FIRST_REFRESH_SECONDS
        while True:
            await asyncio.sleep(pause * self._node.runtime.random.uniform(0.5, 1))
            await self._overlay.refresh()
            pause = min(8 * pause, LAST_REFRESH_SECONDS)

    async def _read(self, key: Key, want: FindRequest.Want) -> dict[bytes, Record]:
        found = await self._find(position_of(encode_key(key)), want, PLAIN)
        now = self._node.runtime.clock()
        return {
            subkey: Record(value=deserialize(entry.value), ttl=entry.expires_at - now)
            for subkey, entry in found.entries.items()
            if entry.is_live(now)
        }

    async def _write(self, key: Key, subkey: Key | None, value: bytes, ttl: float) -> bool:
        position, slot = position_of(encode_key(key)), encode_subkey(subkey)
        found = await self._find(position, FindRequest.VERSION, slot)
        replaced = found.entries.get(slot)
        # Above our own last write too, so that two of ours at once never share a version.
        self._last_version = max(self._last_version, replaced.version if replaced else 0) + 1
        expires_at = self._node.runtime.clock() + ttl
        entry = Entry(
            subkey=slot,
            version=self._last_version,
            writer=bytes(self.peer_id),
            value=value,
            expires_at=expires_at,
            guarded_until=expires_at,
        ).merge(replaced)
        outcomes = await self._overlay.store(found.replicas, position, entry)
        if not outcomes:
            raise UnreachableError(f"cannot store {key!r}: its replicas stopped answering")
        if set(outcomes) == {StoreReply.FULL}:
            raise StorageFullError(
                f"cannot store {key!r}: its replicas are full, or the key and its subkeys would "
                f"exceed {MAX_BYTES_A_KEY:,} bytes"
            )
        return StoreReply.SUPERSEDED not in outcomes

    async def _find(self, position: int, want: FindRequest.Want, slot: bytes) -> Found:
        found = await self._overlay.find(position, want, slot)
        if not found.replicas:
            raise UnreachableError(
                "no peer that holds records answers, and this one holds none since it does not "
                "listen; check the network, or join again through a live peer"
            )
        return found


def check_node_arguments(
    node: object, kind: type, initial_peers: object, options: NodeOptions
) -> None:
    if node is None:
        return
    if not isinstance(node, kind):
        raise UsageError(f"node must be a {kind.__name__} here, not {type(node).__name__}")
    if initial_peers or options:
        name = "initial_peers" if initial_peers else next(iter(options))
        raise UsageError(f"`{name}` belongs to the node: pass it there, or leave `node` out")
