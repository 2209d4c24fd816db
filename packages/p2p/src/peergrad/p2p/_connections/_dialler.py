"""Remembers where peers may be dialled, and makes connections to them.

Callers that want the same peer share one dial. A peer's addresses are raced, direct ones first, and
at most one of them becomes a connection. A dial that fails names each address and its reason.
"""

import asyncio
import contextlib
import copy
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from peergrad.p2p._base._address import Address, direct_only, relay_of
from peergrad.p2p._base._errors import (
    AdmissionError,
    IdentityInUseError,
    RefusedError,
    UnreachableError,
)
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._connections._manager import ConnectionManager
from peergrad.p2p._transport._network import Network, dial_until_accepted, explain
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import (
    ClosedError,
    ExpiringStore,
    NetworkError,
    PeerError,
    PeergradError,
    Runtime,
    TaskOwner,
    ThreadOwner,
    deadline,
    wait_at_most,
)

T = TypeVar("T")

CircuitOpener: TypeAlias = Callable[[Connection, PeerId, Socket], Awaitable[None]]
"""It connects the socket to a peer, through the relay at the far end of the connection."""

logger = logging.getLogger("peergrad.p2p")


class DialError(UnreachableError):
    """Keeps the failures apart, for the caller that wants to retry or to merge them."""

    def __init__(self, message: str, failures: dict[Address, Exception] | None = None) -> None:
        self.failures = failures or {}
        lines = [f"\n  {address}: {explain(error)}" for address, error in self.failures.items()]
        super().__init__(message + "".join(lines))

    def for_users(self) -> PeergradError:
        """Returns the same message, with the type of the failure that says most."""
        for kind in IdentityInUseError, RefusedError, AdmissionError:
            if self.first(kind):
                return kind(str(self))
        return UnreachableError(str(self))

    def first(self, kind: type[Exception]) -> Exception | None:
        return next((error for error in self.failures.values() if isinstance(error, kind)), None)


class _DialTarget(NamedTuple):
    """Says what a shared dial is for."""

    peer_id: PeerId
    as_relay: bool


class Dialler:
    """Holds the address book, and the dials that are under way."""

    def __init__(
        self,
        our_id: PeerId,
        connections: ConnectionManager,
        network: Network,
        runtime: Runtime,
        tasks: TaskOwner,
        open_circuit: CircuitOpener,
        limits: ConnectionLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._open_circuit = open_circuit
        self._our_id = our_id
        self._connections = connections
        self._address_policy = connections.address_policy
        self._network = network
        self._clock, self._random = runtime.clock, runtime.random
        self._tasks = tasks
        self._dials: dict[_DialTarget, asyncio.Future[Exception | None]] = {}
        self._next_warning_at = -math.inf
        self._address_book: ExpiringStore[PeerId, tuple[Address, ...]] = ExpiringStore(
            max_size=limits.max_known_peers, clock=runtime.clock
        )

    def addresses_of(self, peer_id: PeerId) -> tuple[Address, ...]:
        return self._address_book.get(peer_id) or ()

    def add_addresses(self, peer_id: PeerId, addresses: Sequence[Address]) -> None:
        self._address_policy.take_named("addresses", addresses)
        known = self.addresses_of(peer_id)
        merged = tuple(dict.fromkeys([*(each.with_peer(peer_id) for each in addresses), *known]))
        if merged:
            kept = merged[: self._limits.max_addresses_per_peer]
            self._address_book.set(peer_id, kept, ttl=self._limits.address_seconds)

    def note_connection(self, connection: Connection) -> None:
        assert self._owner.is_current()
        for target in _DialTarget(connection.peer_id, False), _DialTarget(connection.peer_id, True):
            if self._find(target) and (outcome := self._dials.pop(target, None)):
                outcome.set_result(None)

    async def connection_to(self, peer_id: PeerId, *, as_relay: bool = False) -> Connection:
        """Callers share one dial, and a connection from the peer ends their wait too.

        The connection to a relay is a direct one, and needs no admission.
        """
        assert self._owner.is_current()
        target = _DialTarget(peer_id, as_relay)
        while (connection := self._find(target)) is None:
            if (outcome := self._dials.get(target)) is None:
                outcome = asyncio.get_running_loop().create_future()
                dial = self._tasks.spawn(self._dial_known(target, outcome))
                dial.add_done_callback(partial(self._end_wait, target, outcome))
                self._dials[target] = outcome
            if error := await asyncio.shield(outcome):
                raise copy.copy(error)
        if as_relay:
            connection.require_fit_to_relay()
        return connection

    async def dial(self, addresses: Sequence[Address], *, as_relay: bool = False) -> Connection:
        """Connects to one peer, at the first of its addresses that works."""
        assert self._owner.is_current()

        async def shake_hands(socket: Socket, address: Address) -> Connection:
            connection = await self._connections.shake_hands(
                socket, outbound=True, expected=address.peer_id, as_relay=as_relay
            )
            self.add_addresses(connection.peer_id, [address])
            return connection

        by_relay: dict[PeerId, Address] = {}  # Each relay gets one circuit.
        for address in reversed(addresses):
            if address.relay is not None:
                by_relay[address.relay] = address
                self.add_addresses(address.relay, [relay_of(address)])
        circuits = list(by_relay.values())
        self._random.shuffle(circuits)  # That spreads the load.
        ordered = [*direct_only(addresses), *circuits]
        return await _dial_first(ordered, self._connect, shake_hands, self._limits)

    async def probe(self, addresses: Sequence[Address]) -> Address:
        """Returns one of a peer's addresses at which a new connection would reach it, or raises."""

        async def probe(socket: Socket, address: Address) -> Address:
            await self._connections.probe(socket, address.peer_id)
            return address

        return await _dial_first(addresses, self._connect, probe, self._limits)

    async def punch(
        self, addresses: Sequence[Address], source: Address | None, *, as_client: bool
    ) -> None:
        """Dials from the port of `source`, while the peer dials us. Both know who is the client."""

        async def connect(address: Address) -> Socket:
            if source is not None and source.kind == address.kind:
                with contextlib.suppress(ConnectionRefusedError):
                    return await dial_until_accepted(
                        partial(self._connect, address, source),
                        attempts=self._limits.punch_retries,
                        pause_seconds=self._limits.punch_retry_seconds,
                    )
            return await self._connect(address)

        async def shake_hands(socket: Socket, address: Address) -> Connection:
            return await self._connections.shake_hands(
                socket, outbound=as_client, expected=address.peer_id, is_punched=True
            )

        if not addresses:
            raise UnreachableError("the peer named no address to punch a hole to")
        await _dial_first(addresses, connect, shake_hands, self._limits)

    def _end_wait(
        self,
        target: _DialTarget,
        outcome: asyncio.Future[Exception | None],
        dial: asyncio.Task[None],
    ) -> None:
        """Answers those who wait for a dial that was cut short."""
        if outcome.done():
            return
        del self._dials[target]
        if self._tasks.closed:
            error = self._tasks.failure or ClosedError("the node was closed during the call")
        else:
            cause = "a cancellation" if dial.cancelled() else repr(dial.exception())
            error = UnreachableError(f"the dial to {target.peer_id} ended with {cause}")
        outcome.set_result(error)

    def _find(self, target: _DialTarget) -> Connection | None:
        pool = self._connections.pool
        return pool.direct(target.peer_id) if target.as_relay else pool.usable(target.peer_id)

    async def _dial_known(
        self, target: _DialTarget, outcome: asyncio.Future[Exception | None]
    ) -> None:
        peer_id = target.peer_id
        error: Exception = UnreachableError(f"cannot reach {peer_id}: no address of it is known")
        tried: set[Address] = set()
        # A newer address may be added while we are trying the old ones.
        while not outcome.done() and len(tried) < 2 * self._limits.max_addresses_per_peer:
            fresh = [each for each in self.addresses_of(peer_id) if each not in tried]
            if not (fresh := direct_only(fresh) if target.as_relay else fresh):
                break
            tried.update(fresh)
            try:
                await self.dial(fresh, as_relay=target.as_relay)
                error = UnreachableError(f"{peer_id} closed the connection at once")
            except DialError as failure:
                error = failure.for_users()
            except Exception as failure:
                error = failure
        if not outcome.done():
            self._dials.pop(target).set_result(error)
        # Services take a refusal for a peer that has left, and would go on alone in silence.
        if isinstance(error, RefusedError) and self._clock() >= self._next_warning_at:
            self._next_warning_at = self._clock() + self._limits.refusal_warning_seconds
            logger.warning("%s", error)

    async def _connect(self, address: Address, source: Address | None = None) -> Socket:
        with self._connections.new_socket().dialling() as socket:
            if address.relay is not None:
                assert address.peer_id is not None
                relay = await self._reach_relay(address.relay)
                await self._open_circuit(relay, address.peer_id, socket)
                return socket
            seconds = self._limits.connect_seconds
            async with deadline(seconds, f"no answer within {seconds:g} s"):
                *others, last = await self._address_policy.targets_of(address)
                for other in others:
                    with contextlib.suppress(OSError):
                        await self._network.dial(other, socket, source=source)
                        return socket
                await self._network.dial(last, socket, source=source)
        return socket

    async def _reach_relay(self, relay: PeerId) -> Connection:
        if relay == self._our_id:
            raise UnreachableError("its relay is this node, to which it is no longer connected")
        try:
            return await self.connection_to(relay, as_relay=True)
        except (NetworkError, PeerError) as error:  # Even a refusal says nothing about the peer.
            raise UnreachableError(f"the relay failed: {' '.join(str(error).split())}") from None


async def _dial_first(
    addresses: Sequence[Address],
    connect: Callable[[Address], Awaitable[Socket]],
    shake_hands: Callable[[Socket, Address], Awaitable[T]],
    limits: ConnectionLimits,
) -> T:
    """Races the sockets, but shakes hands over one at a time.

    So the peer never sees a second connection that we are about to drop.
    """
    failures: dict[Address, Exception] = {}
    results: list[T] = []
    one_handshake = asyncio.Lock()
    is_decided = False

    async def attempt(address: Address) -> None:
        socket = None
        try:
            socket = await connect(address)
            if socket.relay_limit and len(direct_only(addresses)) < len(addresses) - 1:
                await asyncio.sleep(limits.limited_circuit_seconds)
            if len(addresses) > 1:  # One that accepts and stays silent must not hold up the rest.
                await wait_at_most(limits.greeting_seconds, socket.wait_for_greeting())
            async with one_handshake:
                results.append(await shake_hands(socket, address))
                cancel_others()
        except AdmissionError as error:
            failures[address] = error
            cancel_others()  # It was the right peer, and its other addresses would say the same.
        except (OSError, NetworkError, PeerError) as error:
            failures[address] = error
        except asyncio.CancelledError:
            if socket is not None:
                socket.abort("the dial was cancelled")
            raise

    def cancel_others() -> None:
        nonlocal is_decided
        is_decided = True
        for task in tasks:
            if task is not asyncio.current_task():
                task.cancel()

    tasks: list[asyncio.Task[None]] = []
    async with asyncio.TaskGroup() as group:
        for address in addresses:
            tasks.append(group.create_task(attempt(address)))
            await asyncio.wait(tasks[-1:], timeout=limits.stagger_seconds)
            if is_decided:
                break
    if not results:
        raise DialError(f"cannot reach {addresses[0].peer_id or 'the peer'}:", failures)
    return results[0]
