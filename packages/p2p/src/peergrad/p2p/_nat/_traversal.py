"""Wires the parts of NAT traversal to a node's connections and handlers."""

import logging
from collections.abc import Collection, Sequence

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import UnreachableError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._dialler import Dialler
from peergrad.p2p._connections._manager import ConnectionManager
from peergrad.p2p._connections._router import Router
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.p2p._nat import _autonat, _circuits, _hole_punch
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._reachability import ReachabilityTracker
from peergrad.p2p._nat._relay import Relay
from peergrad.p2p._nat._relay_limits import RelayLimits, RelayUsage
from peergrad.utils import NetworkError, PeerError, Runtime, TaskOwner

logger = logging.getLogger("peergrad.p2p")


class NatTraversal:
    """Builds the parts, and subscribes each to the connections and protocols that it needs."""

    def __init__(
        self,
        our_id: PeerId,
        connections: ConnectionManager,
        dialler: Dialler,
        router: Router,
        runtime: Runtime,
        tasks: TaskOwner,
        *,
        listens: bool,
        relays: Sequence[Address],
        relay_limits: RelayLimits | None,
        limits: NatLimits,
    ) -> None:
        self._connections = connections
        self._clock, self._random = runtime.clock, runtime.random
        self._tasks = tasks
        self._limits = limits
        pool = connections.pool
        relay = Relay(our_id, relay_limits, pool, runtime, limits) if relay_limits else None
        tracker = ReachabilityTracker(our_id, relays, relay, dialler, pool, runtime, tasks, limits)
        probe = tracker.probe
        puncher = _hole_punch.HolePuncher(
            dialler, pool, runtime.clock, tasks, lambda: probe.listen_addresses.listening, limits
        )
        self._relay, self.tracker, self.puncher = relay, tracker, puncher
        connections.on_connection += [
            puncher.note_connection,
            probe.note_connection,
            self._watch_if_circuit,
            lambda _: tracker.reservations.fill(),
        ]
        connections.on_loss += [puncher.note_loss, probe.note_loss]
        autonat = _autonat.AutoNatServer(dialler, connections.address_policy, limits)
        router.add_with_connection(_autonat.PROTOCOL, autonat.answer)
        router.add_with_connection(_hole_punch.PROTOCOL, puncher.answer)
        if listens or relays:
            router.add_with_connection(_circuits.STOP, self._accept_circuit, for_relay_only=True)
        if relay is not None:
            connections.on_loss.append(relay.note_loss)
            router.add_with_connection(_circuits.HOP, relay.answer)
            router.add_with_connection(_circuits.DETOUR, relay.answer)
            router.add(_circuits.RELEASE, relay.release)

    @property
    def relay_usage(self) -> RelayUsage:
        if self._relay is None:
            return RelayUsage(reservations=0, circuits=0, bytes_relayed=0)
        return self._relay.usage

    async def connect_by_detour(self, peer_id: PeerId) -> None:
        """Asks a few of our peers, picked at random, for a circuit to one that we cannot dial."""
        pool, failure = self._connections.pool, "this node has no other peer"
        relays = [c for c in pool.plain_connections if c.is_peergrad and not c.is_relay_only]
        for relay in self._random.sample(relays, min(len(relays), self._limits.detour_relays)):
            if pool.usable(peer_id):
                return
            try:
                await self._dial_through(relay, peer_id)
            except (NetworkError, PeerError) as error:
                failure = str(error)
        if not pool.usable(peer_id):
            raise UnreachableError(f"cannot reach {peer_id} through another peer: {failure}")

    def worth_naming(self, protocols: Collection[str]) -> list[str]:
        """Peers take a node that names the relay's protocol for one that can be dialled."""
        relays_now = self._relay is not None and bool(self._relay.addresses)
        return [each for each in protocols if each != _circuits.HOP or relays_now]

    async def _dial_through(self, relay: Connection, peer_id: PeerId) -> None:
        relay.require_fit_to_relay()
        with self._connections.new_socket().dialling() as socket:
            await _circuits.open_circuit(
                relay, peer_id, socket, self._limits, protocol=_circuits.DETOUR
            )
        await self._connections.shake_hands(socket, outbound=True, expected=peer_id)
        logger.info("%s cannot be dialled, and is now reached through %s", peer_id, relay.peer_id)

    def _watch_if_circuit(self, connection: Connection) -> None:
        if connection.is_relayed and not self._tasks.closed:
            self._tasks.spawn(_circuits.retire_when_idle(connection, self._clock, self._limits))

    async def _accept_circuit(self, stream: YamuxStream, relay: Connection) -> None:
        socket = self._connections.new_inbound_socket()
        await _circuits.accept_circuit(stream, relay, socket, self._limits)
