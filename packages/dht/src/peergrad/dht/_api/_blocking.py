"""Offers `AsyncDHT` to code that does not use asyncio."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self, Unpack

from peergrad.dht._api._dht import (
    DEFAULT_REPLICAS,
    DEFAULT_TTL_SECONDS,
    AsyncDHT,
    check_node_arguments,
)
from peergrad.dht._api._environment import Environment, warn_if_swarm_is_named
from peergrad.dht._api._peer_cache import PeerCache
from peergrad.dht._records._keys import Key
from peergrad.dht._records._record import Record
from peergrad.dht._records._validation import Validator
from peergrad.p2p import Address, Addresses, IdentityInUseError, Node, NodeOptions, PeerId
from peergrad.utils import PeergradError


class DHT:
    """Runs an `AsyncDHT` on its node's thread, for any other to call. It returns once joined."""

    def __init__(
        self,
        initial_peers: Addresses = (),
        *,
        node: Node | None = None,
        validators: Validator | Iterable[Validator] = (),
        replicas: int = DEFAULT_REPLICAS,
        **options: Unpack[NodeOptions],
    ) -> None:
        check_node_arguments(node, Node, initial_peers, options)
        if node is None and not initial_peers:
            warn_if_swarm_is_named()
        self._owns_node = node is None
        self._node = node or Node(initial_peers, **options)
        try:
            self._core = AsyncDHT(node=self._node.core, validators=validators, replicas=replicas)
            # It has no owner, since a table that nobody calls any more still serves its peers.
            self._close_core = self._node.adopt(self._core)
        except BaseException:
            if self._owns_node:
                self._node.close()
            raise

    @classmethod
    def from_env(
        cls,
        *,
        initial_peers: Addresses | None = None,
        validators: Validator | Iterable[Validator] = (),
        replicas: int = DEFAULT_REPLICAS,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Joins as `peergrad run` says, through the `PEERGRAD_` variables. With none, as `DHT()`.

        A keyword takes the place of its variable.
        """
        environment = Environment.read()
        start = partial(
            cls, validators=validators, replicas=replicas, **environment.options | options
        )
        given = environment.initial_peers if initial_peers is None else initial_peers
        if environment.peer_cache is None:
            return start(given)
        cache = PeerCache(environment.peer_cache, seeds := Address.parse_all(given))
        try:
            dht = start([*seeds, *cache.addresses])
        except PeergradError as error:
            if not cache.addresses or isinstance(error, IdentityInUseError):
                raise
            # The first peer must be able to begin again, and any other's error is about its seeds.
            dht = start(seeds)
        dht.node.submit(cache.keep_current(dht.core))
        return dht

    @property
    def node(self) -> Node:
        return self._node

    @property
    def core(self) -> AsyncDHT:
        """This is the table itself. Use it only in coroutines for `node.run` or `node.submit`."""
        return self._core

    @property
    def peer_id(self) -> PeerId:
        return self._core.peer_id

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self._core.addresses

    @property
    def is_client(self) -> bool:
        self._core.raise_if_unusable()
        return self._core.is_client

    def add_validator(self, validator: Validator) -> None:
        async def add() -> None:
            self._core.add_validator(validator)

        self._node.run(add())

    def store(
        self,
        key: Key,
        value: Any,
        *,
        ttl: float = DEFAULT_TTL_SECONDS,
        subkey: Key | None = None,
        owned: bool = False,
    ) -> bool:
        return self._node.run(self._core.store(key, value, ttl=ttl, subkey=subkey, owned=owned))

    def store_many(
        self,
        values: Mapping[Any, Any],
        *,
        ttl: float = DEFAULT_TTL_SECONDS,
        subkey: Key | None = None,
        owned: bool = False,
    ) -> dict[Key, bool]:
        return self._node.run(self._core.store_many(values, ttl=ttl, subkey=subkey, owned=owned))

    def withdraw(self, key: Key, *, subkey: Key | None = None) -> bool:
        return self._node.run(self._core.withdraw(key, subkey=subkey))

    def get(
        self,
        key: Key,
        *,
        owner: PeerId | None = None,
        first_answer: bool = False,
        max_age: float = 0,
    ) -> Record | None:
        return self._node.run(
            self._core.get(key, owner=owner, first_answer=first_answer, max_age=max_age)
        )

    def get_many(
        self,
        keys: Iterable[Key],
        *,
        owner: PeerId | None = None,
        first_answer: bool = False,
        max_age: float = 0,
    ) -> dict[Key, Record | None]:
        return self._node.run(
            self._core.get_many(keys, owner=owner, first_answer=first_answer, max_age=max_age)
        )

    def get_subkeys(
        self,
        key: Key,
        *,
        owner: PeerId | None = None,
        first_answer: bool = False,
        max_age: float = 0,
    ) -> dict[Key, Record]:
        return self._node.run(
            self._core.get_subkeys(key, owner=owner, first_answer=first_answer, max_age=max_age)
        )

    def find_peer(self, peer_id: PeerId) -> tuple[Address, ...]:
        return self._node.run(self._core.find_peer(peer_id))

    def nearest_peers(self, key: Key, *, count: int = DEFAULT_REPLICAS) -> list[PeerId]:
        return self._node.run(self._core.nearest_peers(key, count=count))

    def close(self) -> None:
        """Closes what was built on the table, the table, and its node unless that was given."""
        if self._owns_node:
            self._node.close()
        else:
            self._close_core()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
