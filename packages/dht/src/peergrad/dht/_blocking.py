"""The blocking twin of `AsyncDHT`."""

from typing import Any, Self, Unpack

from peergrad.dht._dht import DEFAULT_TTL_SECONDS, AsyncDHT, Record, check_node_arguments
from peergrad.dht._keys import Key
from peergrad.p2p import Address, Addresses, Node, NodeOptions, PeerId


class DHT:
    """An `AsyncDHT` on its node's thread, callable from any other. It returns once joined."""

    def __init__(
        self,
        initial_peers: Addresses = (),
        *,
        node: Node | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        check_node_arguments(node, Node, initial_peers, options)
        self._owns_node = node is None
        self._node = node or Node(initial_peers, **options)
        self._core = AsyncDHT(node=self._node.core)
        try:
            # With no owner: a table that nobody calls any more still serves its peers.
            self._close_core = self._node.adopt(self._core)
        except BaseException:
            if self._owns_node:
                self._node.close()
            raise

    @property
    def node(self) -> Node:
        return self._node

    @property
    def core(self) -> AsyncDHT:
        """The table itself. Use it only in coroutines given to `node.run` or `node.submit`."""
        return self._core

    @property
    def peer_id(self) -> PeerId:
        return self._core.peer_id

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self._core.addresses

    def store(
        self, key: Key, value: Any, *, ttl: float = DEFAULT_TTL_SECONDS, subkey: Key | None = None
    ) -> bool:
        return self._node.run(self._core.store(key, value, ttl=ttl, subkey=subkey))

    def withdraw(self, key: Key, *, subkey: Key | None = None) -> bool:
        return self._node.run(self._core.withdraw(key, subkey=subkey))

    def get(self, key: Key) -> Record | None:
        return self._node.run(self._core.get(key))

    def get_subkeys(self, key: Key) -> dict[Key, Record]:
        return self._node.run(self._core.get_subkeys(key))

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
