"""Builds a node of the table from its parts, and offers it to users."""

import contextlib
import logging
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, TypeVar, Unpack

from peergrad.dht._limits import DHTLimits
from peergrad.dht._maintenance._replication import Replicator
from peergrad.dht._maintenance._table import TableMaintenance
from peergrad.dht._operations._cache import ReadCache
from peergrad.dht._operations._overlay import Overlay
from peergrad.dht._operations._reader import ReadOptions, RecordReader
from peergrad.dht._operations._relay_addresses import RelayAddressRecords
from peergrad.dht._operations._writer import Change, RecordWriter
from peergrad.dht._records._entry import MAX_TTL_SECONDS, MAX_VALUE_BYTES
from peergrad.dht._records._keys import (
    PLAIN,
    Key,
    decode_key,
    encode_key,
    encode_subkey,
    require_peer_id,
)
from peergrad.dht._records._record import Record
from peergrad.dht._records._validation import Validator, Validators
from peergrad.dht._requests._batching import in_batches, together
from peergrad.dht._requests._requester import Requester
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import BUCKET_SIZE
from peergrad.dht._serving._service import DHTService
from peergrad.dht._serving._storage import Storage
from peergrad.dht._wire_pb2 import Query
from peergrad.p2p import Address, Addresses, AsyncNode, NodeOptions, PeerId
from peergrad.utils import (
    AsyncResource,
    ClosedError,
    TaskOwner,
    UsageError,
    WaitNotice,
    require_int,
    require_number,
    serialize,
)

T = TypeVar("T")

logger = logging.getLogger("peergrad.dht")

DEFAULT_TTL_SECONDS = 60.0
# If 30% of the nodes vanish at once, a record is lost with a chance of 0.3^8, or 1 in 15,000.
DEFAULT_REPLICAS = 8


class AsyncDHT(AsyncResource):
    """Runs a node of the table on the running event loop. Once started, it has joined.

    Each key has a plain value and any number of subkeys, all independent of each other. A write
    replaces the writes to the same slot that came before it, whatever their lifetimes.

    Args:
        node: A started node to share. Without it, the other keywords are those of `AsyncNode`.
        validators: Checks that a record must all pass, to be stored or read by this node.
        replicas: How many nodes hold each key, up to 20. Give all peers the same number.
    """

    def __init__(
        self,
        initial_peers: Addresses = (),
        *,
        node: AsyncNode | None = None,
        validators: Validator | Iterable[Validator] = (),
        replicas: int = DEFAULT_REPLICAS,
        limits: DHTLimits | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        check_node_arguments(node, AsyncNode, initial_peers, options)
        super().__init__(parent=node)
        self._validators = Validators(validators)
        replicas = require_int("replicas", replicas, minimum=1, maximum=BUCKET_SIZE)
        self._owns_node = node is None
        self._node = node = node or AsyncNode(initial_peers, **options)
        self._serving = False
        self._requests = TaskOwner("DHT")  # They outlast `_tasks`, for the last hand-over.
        clock, limits = node.runtime.clock, limits or DHTLimits()
        self._neighbours = neighbours = Neighbours(node, replicas, limits)
        self._storage, cache = Storage(clock, limits), ReadCache(clock, limits)
        self._service = DHTService(neighbours, self._storage, self._validators, node.runtime)
        requester = Requester(node, neighbours, self._requests, limits)
        self._overlay = Overlay(neighbours, requester, self._service, self._validators, limits)
        self._maintenance = TableMaintenance(node, neighbours, requester, self._tasks, limits)
        self._replicator = Replicator(neighbours, requester, self._storage, node.runtime, limits)
        neighbours.on_change = self._replicator.table_changed
        self._service.on_news = self._replicator.written
        self._reader = RecordReader(self._overlay, cache, clock)
        self._writer = RecordWriter(node, self._overlay, self._validators, cache, limits)
        self._cache = cache
        self._relay_addresses = RelayAddressRecords(
            node, self._reader, self._writer, self._tasks, limits
        )

    @property
    def node(self) -> AsyncNode:
        return self._node

    @property
    def peer_id(self) -> PeerId:
        return self._node.peer_id

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Another peer passes these as `initial_peers` to join through this one."""
        return self._node.addresses

    @property
    def is_client(self) -> bool:
        """Tells whether this node holds no records, since no peer has been able to dial it."""
        return not self._neighbours.is_server

    @property
    def known_addresses(self) -> tuple[Address, ...]:
        """The other nodes in this one's routing table can be dialled there, and joined through."""
        return tuple(each for peer in self._neighbours.table.members() for each in peer.addresses())

    def add_validator(self, validator: Validator) -> None:
        """It also applies to reads of the records that are stored already."""
        self._validators.add(validator)
        self._cache.clear()

    async def store(
        self,
        key: Key,
        value: Any,
        *,
        ttl: float = DEFAULT_TTL_SECONDS,
        subkey: Key | None = None,
        owned: bool = False,
    ) -> bool:
        """Stores `value` for `ttl` seconds. Returns False if another record won instead.

        With `owned`, this peer signs the record, and no other can replace or withdraw it.
        """
        [won] = await self._call(self._writer.write([_change(key, value, ttl, subkey, owned)]))
        return won

    async def store_many(
        self,
        values: Mapping[Any, Any],
        *,
        ttl: float = DEFAULT_TTL_SECONDS,
        subkey: Key | None = None,
        owned: bool = False,
    ) -> dict[Key, bool]:
        """Does `store` for each key of `values`, in far fewer requests. It is not atomic."""
        if not isinstance(values, Mapping):
            raise UsageError(
                f"store_many takes a dict of keys and values, not {type(values).__name__}"
            )
        changes = {key: _change(key, value, ttl, subkey, owned) for key, value in values.items()}
        results = await self._call(self._writer.write(list(changes.values())))
        return dict(zip(changes, results, strict=True))

    async def withdraw(self, key: Key, *, subkey: Key | None = None) -> bool:
        """Ends a record's life now. Returns False if another peer owns it, or wrote meanwhile."""
        change = Change(key=encode_key(key), subkey=encode_subkey(subkey))
        [won] = await self._call(self._writer.write([change]))
        return won

    async def get(
        self,
        key: Key,
        *,
        owner: PeerId | None = None,
        first_answer: bool = False,
        max_age: float = 0,
    ) -> Record | None:
        """Returns the newest plain value of `key` on its replicas.

        Args:
            owner: Takes only a record that this peer owns.
            first_answer: Takes the first record found, which is sooner, and may not be the newest.
            max_age: Reuses the result of a like read that this node made within so many seconds.
        """
        how = ReadOptions(Query.VALUE, owner, first_answer, max_age)
        return (await self._call(self._reader.read(encode_key(key), how))).get(PLAIN)

    async def get_many(
        self,
        keys: Iterable[Key],
        *,
        owner: PeerId | None = None,
        first_answer: bool = False,
        max_age: float = 0,
    ) -> dict[Key, Record | None]:
        """Does `get` for each of `keys`, in far fewer requests."""
        if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
            raise UsageError(f"get_many takes a list of keys, not {keys!r:.80}")
        how = ReadOptions(Query.VALUE, owner, first_answer, max_age)
        given = {encode_key(key): key for key in keys}

        async def read_all() -> dict[Key, Record | None]:
            records = []
            for batch in in_batches(list(given)):
                records += await together([self._reader.read(key, how) for key in batch])
            return {key: each.get(PLAIN) for key, each in zip(given.values(), records, strict=True)}

        return await self._call(read_all())

    async def get_subkeys(
        self,
        key: Key,
        *,
        owner: PeerId | None = None,
        first_answer: bool = False,
        max_age: float = 0,
    ) -> dict[Key, Record]:
        """Returns the newest value of each subkey of `key`, merged over its replicas. See `get`."""
        how = ReadOptions(Query.SUBKEYS, owner, first_answer, max_age)
        records = await self._call(self._reader.read(encode_key(key), how))
        return {decode_key(subkey): record for subkey, record in records.items()}

    async def find_peer(self, peer_id: PeerId) -> tuple[Address, ...]:
        """Returns where the table last saw a peer, or through which relays it can be reached.

        The node calls this by itself, so `node.connect(peer_id)` and stubs need only the id.
        """
        if require_peer_id("peer_id", peer_id) == self.peer_id:
            return self.addresses
        found = await self._call(self._overlay.find_peer(peer_id))
        return found or await self._call(self._relay_addresses.find(peer_id))

    async def nearest_peers(self, key: Key, *, count: int = DEFAULT_REPLICAS) -> list[PeerId]:
        """Returns up to 20 live nodes nearest to `key`, nearest first, perhaps with this one."""
        count = require_int("count", count, minimum=1, maximum=BUCKET_SIZE)
        nearest = await self._call(self._overlay.nearest(encode_key(key), count))
        return [contact.peer_id for contact in nearest]

    async def _open(self) -> None:
        self._node.serve(self._service)
        self._serving = True
        if self._owns_node:
            self._depend_on(self._node)
            await self._node.start()
        await self._maintenance.join()
        self._replicator.start(self._tasks)
        self._tasks.spawn_vital(self._follow_node())
        self._node.set_peer_finder(self._find_for_node)

    async def _close(self) -> None:
        if self._serving:
            self._node.set_peer_finder(None)
            await self._node.stop_serving(self._service)
        await self._replicator.close(set(self._node.peers))
        await self._requests.close()
        if self._owns_node:
            await self._node.close()

    def _require_open(self) -> None:
        super()._require_open()
        if self._owns_node and self._node.closed:
            raise ClosedError("the DHT's node is closed")

    async def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Each request has a deadline, but a call may make hundreds of them."""
        with WaitNotice(logger, "still waiting for the DHT's nodes to answer"):
            return await super()._call(coroutine)

    async def _follow_node(self) -> None:
        async with contextlib.aclosing(self._node.watch_addresses()) as changes:
            async for _ in changes:
                self._maintenance.follow_node()
                self._relay_addresses.follow_node()

    async def _find_for_node(self, peer_id: PeerId) -> tuple[Address, ...]:
        with contextlib.suppress(ClosedError):  # The node's caller has not closed anything.
            return await self.find_peer(peer_id)
        return ()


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


def _change(key: Key, value: Any, ttl: float, subkey: Key | None, owned: bool) -> Change:
    if require_number("ttl", ttl) > MAX_TTL_SECONDS:
        raise UsageError(f"ttl must be at most {MAX_TTL_SECONDS:,.0f} s (30 days), not {ttl!r}")
    return Change(
        key=encode_key(key),
        subkey=encode_subkey(subkey),
        value=serialize(value, max_bytes=MAX_VALUE_BYTES),
        ttl=float(ttl),
        owned=bool(owned),
    )
