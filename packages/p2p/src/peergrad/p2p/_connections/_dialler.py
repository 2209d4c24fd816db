"""Where peers may be dialled, and the dials that are under way."""

import asyncio
import contextlib
import copy
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from peergrad.p2p._base._address import Address, direct_only, relay_of
from peergrad.p2p._base._errors import RefusedError, UnreachableError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._dial import DialError, dial_first
from peergrad.p2p._connections._manager import ConnectionManager
from peergrad.p2p._nat._circuits import open_circuit
from peergrad.p2p._transport._network import Network
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import (
    ClosedError,
    ExpiringStore,
    NetworkError,
    PeerError,
    Runtime,
    TaskOwner,
    deadline,
)

logger = logging.getLogger("peergrad.p2p")

CONNECT_SECONDS = 5.0
SECONDS_BETWEEN_WARNINGS = 600.0
MAX_KNOWN_PEERS = 10_000
MAX_ADDRESSES_PER_PEER = 16
ADDRESS_SECONDS = 24 * 3600.0
# A host with no firewall refuses a hole punch that comes before its own.
PUNCH_RETRIES = 10
PUNCH_RETRY_SECONDS = 0.05


class _Goal(NamedTuple):
    peer_id: PeerId
    as_relay: bool


class Dialler:
    def __init__(
        self,
        our_id: PeerId,
        connections: ConnectionManager,
        network: Network,
        runtime: Runtime,
        tasks: TaskOwner,
    ) -> None:
        self._our_id = our_id
        self._connections = connections
        self._address_policy = connections.address_policy
        self._network = network
        self._clock, self._random = runtime.clock, runtime.random
        self._tasks = tasks
        self._dials: dict[_Goal, asyncio.Future[Exception | None]] = {}
        self._next_warning_at = -math.inf
        self._address_book: ExpiringStore[PeerId, tuple[Address, ...]] = ExpiringStore(
            max_size=MAX_KNOWN_PEERS, clock=runtime.clock
        )

    def addresses_of(self, peer_id: PeerId) -> tuple[Address, ...]:
        return self._address_book.get(peer_id) or ()

    def add_addresses(self, peer_id: PeerId, addresses: Sequence[Address]) -> None:
        self._address_policy.take_named("addresses", addresses)
        known = self.addresses_of(peer_id)
        merged = tuple(dict.fromkeys([*(each.with_peer(peer_id) for each in addresses), *known]))
        if merged:
            self._address_book.set(peer_id, merged[:MAX_ADDRESSES_PER_PEER], ttl=ADDRESS_SECONDS)

    def note_connection(self, connection: Connection) -> None:
        for goal in _Goal(connection.peer_id, False), _Goal(connection.peer_id, True):
            if self._find(goal) and (outcome := self._dials.pop(goal, None)):
                outcome.set_result(None)

    async def connection_to(self, peer_id: PeerId, *, as_relay: bool = False) -> Connection:
        """Callers share one dial, and a connection from the peer ends their wait too.

        The connection to a relay is a direct one, and needs no admission.
        """
        goal = _Goal(peer_id, as_relay)
        while (connection := self._find(goal)) is None:
            if (outcome := self._dials.get(goal)) is None:
                outcome = asyncio.get_running_loop().create_future()
                self._tasks.spawn(self._dial_known(goal, outcome))
                self._dials[goal] = outcome
            if error := await asyncio.shield(outcome):
                raise copy.copy(error)
        if as_relay:
            connection.require_fit_to_relay()
        return connection

    async def dial(self, addresses: Sequence[Address], *, as_relay: bool = False) -> Connection:
        """Connects to one peer, at the first of its addresses that works."""

        async def shake_hands(socket: Socket, address: Address) -> Connection:
            connection = await self._connections.shake_hands(
                socket, outbound=True, expected=address.peer_id, as_relay=as_relay
            )
            self.add_addresses(connection.peer_id, [address])
            return connection

        by_relay: dict[PeerId, Address] = {}  # One circuit for each, whatever its addresses.
        for address in reversed(addresses):
            if address.relay is not None:
                by_relay[address.relay] = address
                self.add_addresses(address.relay, [relay_of(address)])
        circuits = list(by_relay.values())
        self._random.shuffle(circuits)  # To spread the load.
        return await dial_first([*direct_only(addresses), *circuits], self._connect, shake_hands)

    async def probe(self, addresses: Sequence[Address]) -> Address:
        """Returns one of a peer's addresses at which a new connection would reach it, or raises."""

        async def probe(socket: Socket, address: Address) -> Address:
            await self._connections.probe(socket, address.peer_id)
            return address

        return await dial_first(addresses, self._connect, probe)

    async def punch(
        self, addresses: Sequence[Address], source: Address | None, *, as_client: bool
    ) -> None:
        """Dials from the port of `source`, while the peer dials us. Both know who is the client."""

        async def connect(address: Address) -> Socket:
            if source is not None and source.kind == address.kind:
                for _ in range(PUNCH_RETRIES):
                    with contextlib.suppress(ConnectionRefusedError):
                        return await self._connect(address, source)
                    await asyncio.sleep(PUNCH_RETRY_SECONDS)
            return await self._connect(address)

        async def shake_hands(socket: Socket, address: Address) -> Connection:
            return await self._connections.shake_hands(
                socket, outbound=as_client, expected=address.peer_id, is_punched=True
            )

        if not addresses:
            raise UnreachableError("the peer named no address to punch a hole to")
        await dial_first(addresses, connect, shake_hands)

    def close(self) -> None:
        """The owner of `tasks` has closed them by now."""
        for outcome in self._dials.values():
            outcome.set_result(ClosedError("the node was closed during the call"))
        self._dials.clear()

    def _find(self, goal: _Goal) -> Connection | None:
        pool = self._connections.pool
        return pool.direct(goal.peer_id) if goal.as_relay else pool.usable(goal.peer_id)

    async def _dial_known(self, goal: _Goal, outcome: asyncio.Future[Exception | None]) -> None:
        peer_id = goal.peer_id
        error: Exception = UnreachableError(f"cannot reach {peer_id}: no address of it is known")
        tried: set[Address] = set()
        # A newer address may be added while we are trying the old ones.
        while not outcome.done() and len(tried) < 2 * MAX_ADDRESSES_PER_PEER:
            fresh = [each for each in self.addresses_of(peer_id) if each not in tried]
            if not (fresh := direct_only(fresh) if goal.as_relay else fresh):
                break
            tried.update(fresh)
            try:
                await self.dial(fresh, as_relay=goal.as_relay)
                error = UnreachableError(f"{peer_id} closed the connection at once")
            except DialError as failure:
                error = failure.for_users()
            except Exception as failure:
                error = failure
        if not outcome.done():
            self._dials.pop(goal).set_result(error)
        # Services take a refusal for a peer that has left, and would go on alone in silence.
        if isinstance(error, RefusedError) and self._clock() >= self._next_warning_at:
            self._next_warning_at = self._clock() + SECONDS_BETWEEN_WARNINGS
            logger.warning("%s", error)

    async def _connect(self, address: Address, source: Address | None = None) -> Socket:
        socket = self._connections.new_socket()
        try:
            if address.relay is not None:
                assert address.peer_id is not None
                await open_circuit(await self._reach_relay(address.relay), address.peer_id, socket)
                return socket
            async with deadline(CONNECT_SECONDS, f"no answer within {CONNECT_SECONDS:g} s"):
                *others, last = await self._address_policy.targets_of(address)
                for target in others:
                    with contextlib.suppress(OSError):
                        await self._network.dial(target, socket, source=source)
                        return socket
                await self._network.dial(last, socket, source=source)
        except BaseException:
            socket.abort("the dial failed")
            raise
        return socket

    async def _reach_relay(self, relay: PeerId) -> Connection:
        if relay == self._our_id:
            raise UnreachableError("its relay is this node, to which it is no longer connected")
        try:
            return await self.connection_to(relay, as_relay=True)
        except (NetworkError, PeerError) as error:  # Even a refusal says nothing about the peer.
            raise UnreachableError(f"the relay failed: {' '.join(str(error).split())}") from None
