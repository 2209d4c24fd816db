"""Offers `AsyncNode` to code that does not use asyncio."""

import atexit
import concurrent.futures
import contextlib
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar, Unpack

from peergrad.p2p._base._address import Address, Addresses
from peergrad.p2p._base._identity import Identity
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._nat._reachability import Reachability
from peergrad.p2p._nat._relay_limits import RelayUsage
from peergrad.p2p._node._loop_thread import LoopThread
from peergrad.p2p._node._node import AsyncNode
from peergrad.p2p._node._options import NodeOptions
from peergrad.p2p._protocols._identify import PeerInfo
from peergrad.p2p._protocols._perf import Bandwidth
from peergrad.p2p._rpc._service import Service
from peergrad.utils import AsyncResource, ClosedError, InternalError

T = TypeVar("T")


class Node:
    """Starts an `AsyncNode` on a thread of its own, and lets any other thread call it.

    It takes the same arguments. A node that is still open when the program ends is closed then.

    A forked child holds none of its sockets. There it gives only its `peer_id`, `identity` and
    `addresses`, `close` does nothing, and all else raises `UsageError`, as do its services.
    """

    def __init__(self, initial_peers: Addresses = (), **options: Unpack[NodeOptions]) -> None:
        self._core = AsyncNode(initial_peers, **options)
        self._thread = LoopThread(self._core)
        atexit.register(self.close)
        try:
            self.run(self._core.start())
        except BaseException:
            self.close()
            raise

    @property
    def core(self) -> AsyncNode:
        """This is the node itself. Use it only in coroutines given to `run` or `submit`."""
        return self._core

    @property
    def peer_id(self) -> PeerId:
        return self._core.peer_id

    @property
    def identity(self) -> Identity:
        return self._core.identity

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self._core.addresses

    @property
    def peers(self) -> tuple[PeerId, ...]:
        self._core.raise_if_unusable()
        return self._core.peers

    @property
    def reachability(self) -> Reachability:
        self._core.raise_if_unusable()
        return self._core.reachability

    @property
    def relay_usage(self) -> RelayUsage:
        async def read() -> RelayUsage:
            return self._core.relay_usage

        return self.run(read())

    def is_relayed(self, peer_id: PeerId) -> bool:
        self._core.raise_if_unusable()
        return self._core.is_relayed(peer_id)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs `coroutine` on the node's thread, and waits for it. Ctrl-C cancels it."""
        return self._thread.run(coroutine)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Starts `coroutine` on the node's thread."""
        return self._thread.submit(coroutine)

    def create_future(self) -> concurrent.futures.Future[Any]:
        """Returns a future for a coroutine to complete, of the kind that `submit` returns.

        It raises in a forked child, and a wait for it warns while the node's thread is blocked.
        """
        return self._thread.create_future()

    def connect(self, addresses: Addresses | PeerId) -> PeerId:
        return self.run(self._core.connect(addresses))

    def ping(self, peer_id: PeerId) -> float:
        return self.run(self._core.ping(peer_id))

    def identify(self, peer_id: PeerId) -> PeerInfo:
        return self.run(self._core.identify(peer_id))

    def can_be_dialled_by(self, peer_id: PeerId) -> bool:
        return self.run(self._core.can_be_dialled_by(peer_id))

    def measure_bandwidth(self, peer_id: PeerId) -> Bandwidth:
        return self.run(self._core.measure_bandwidth(peer_id))

    def serve(self, service: Service, *, namespace: str | None = None) -> None:
        async def serve() -> None:
            self._core.serve(service, namespace=namespace)

        self.run(serve())

    def stop_serving(self, service: Service, *, namespace: str | None = None) -> None:
        self.run(self._core.stop_serving(service, namespace=namespace))

    def adopt(self, core: AsyncResource, *, owner: object = None) -> Callable[[], None]:
        """Starts the `core` of a blocking twin on the node's thread, and returns what closes it.

        It is also closed if `owner` is dropped, since nobody could call it any more.
        """

        def close() -> None:
            if self._thread.is_in_this_process:
                with contextlib.suppress(ClosedError, InternalError):  # It is closed already.
                    self.run(core.close())

        def close_soon() -> None:
            if self._thread.is_in_this_process:
                with contextlib.suppress(ClosedError, InternalError):
                    self.submit(core.close())

        self.run(core.start())
        if owner is not None:
            weakref.finalize(owner, close_soon).atexit = False
        return close

    def close(self) -> None:
        """Closes what was built on the node, then its connections, and ends its thread."""
        if self._thread.is_in_this_process:
            self._thread.stop()
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
