"""Builds a node from its subsystems, and offers its identity, connections and services."""

import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from peergrad.p2p._admission import _enforcer
from peergrad.p2p._admission._address_policy import (
    LoopbackPolicy,
    OpenSwarmPolicy,
    choose_address_policy,
)
from peergrad.p2p._admission._rule import Admission, Open, PeerFilter, as_rule, is_open
from peergrad.p2p._admission._secret import Secret
from peergrad.p2p._base._address import (
    Address,
    Addresses,
    is_dialable,
    is_wildcard,
    parse_addresses,
)
from peergrad.p2p._base._errors import UnreachableError
from peergrad.p2p._base._identity import Identity
from peergrad.p2p._base._multistream import require_protocol
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._bulk import _chunks
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._dialler import DialError, Dialler
from peergrad.p2p._connections._join import join
from peergrad.p2p._connections._manager import ConnectionManager
from peergrad.p2p._connections._router import Router, StreamHandler
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._nat._circuits import open_circuit
from peergrad.p2p._nat._port_mapping import PortMapper, require_mappable
from peergrad.p2p._nat._probe import ListenAddresses
from peergrad.p2p._nat._reachability import Reachability
from peergrad.p2p._nat._relay_limits import RelayLimits, RelayUsage, as_limits
from peergrad.p2p._nat._traversal import NatTraversal
from peergrad.p2p._node._limits import NodeLimits
from peergrad.p2p._node._options import default_listen, load_identity, parse_direct, parse_relays
from peergrad.p2p._protocols import _identify, _perf, _ping
from peergrad.p2p._protocols._identify import PeerInfo
from peergrad.p2p._protocols._perf import Bandwidth
from peergrad.p2p._rpc._service import Service, handler_for, protocol_id
from peergrad.p2p._security._upgrade import OwnAddressError
from peergrad.p2p._transport._network import Network, TcpNetwork
from peergrad.utils import (
    AsyncResource,
    NetworkError,
    PeerError,
    Runtime,
    UsageError,
    deadline,
    redact,
    require_flag,
)

PeerFinder: TypeAlias = Callable[[PeerId], Coroutine[Any, Any, Addresses]]


class AsyncNode(AsyncResource):
    """Runs a libp2p node on the running event loop. Starting it listens, and reaches a seed.

    Args:
        initial_peers: Where to join, or a file that lists that. One that answers is enough.
        listen: Where to accept connections; port 0 takes any. By default that is loopback, or
            every interface if an initial peer's address is not loopback. `()` accepts none,
            not even through a relay, unless `relays` names one.
        announce: What to give out as `addresses`, in place of the listening ones.
        port_mapping: Whether to have the home router forward a port to this node, by UPnP.
        relays: Relays to hold a place at, such as stock ones. They need no admission. A node that
            cannot be dialled also finds relays among its peers.
        act_as_relay: Whether to relay for peers once they can dial this node, or within limits.
        identity: A key, or the path of a key file, which is made if missing. By default, a new key.
        secret: Admits only the peers that have the same one. A `Path` names a file that holds it.
        admission: A rule for whom to admit, such as `TokenAdmission`, or a function of a `PeerId`.
            `"open"` admits anyone. With neither this nor `secret`, the node stays on loopback.
        network: By default, TCP. `peergrad.p2p.testing` has a simulated one.
        runtime: The clock, randomness and threads of this node and all that is built on it.
    """

    def __init__(
        self,
        initial_peers: Addresses = (),
        *,
        listen: Addresses | None = None,
        announce: Addresses = (),
        port_mapping: bool = False,
        relays: Addresses = (),
        act_as_relay: RelayLimits | bool = True,
        identity: Identity | str | os.PathLike[str] | None = None,
        secret: str | bytes | os.PathLike[str] | None = None,
        admission: Admission | PeerFilter | Open | None = None,
        network: Network | None = None,
        runtime: Runtime | None = None,
        limits: NodeLimits | None = None,
    ) -> None:
        super().__init__()
        self._seeds = parse_addresses("initial_peers", initial_peers, from_files=True)
        self._chose_where_to_listen = listen is not None
        self._listen = parse_direct("listen", () if listen is None else listen, dialled=False)
        self._announce = parse_direct("announce", announce)
        named_relays, relay_limits = parse_relays(relays), as_limits(act_as_relay)
        shared_secret, rule = None if secret is None else Secret(secret), as_rule(admission)
        if is_open(admission) and shared_secret:
            raise UsageError('admission="open" admits anyone, so it cannot go with a secret')
        self._runtime, network = runtime or Runtime(), network or TcpNetwork()
        self._limits = limits or NodeLimits.for_this_process()
        self._address_policy = choose_address_policy(
            network,
            self._runtime,
            {
                "initial_peers": self._seeds,
                "listen": self._listen,
                "announce": self._announce,
                "relays": named_relays,
            },
            is_open=is_open(admission),
            has_secret=shared_secret is not None,
            has_rule=rule is not None,
            limits=self._limits.admission,
        )
        if listen is None:
            # A seed's name may stand for loopback, which the policy has then made sure of.
            seeds = () if isinstance(self._address_policy, LoopbackPolicy) else self._seeds
            self._listen = parse_direct("listen", default_listen(seeds), dialled=False)
        self._port_mapper: PortMapper | None = None
        if require_flag("port_mapping", port_mapping):
            require_mappable(self._listen, self._announce, network)
            self._port_mapper = PortMapper(self._runtime, self._limits.nat)
        # It comes after all the other checks, since it may make a file.
        self._identity = load_identity(identity, self._runtime)
        self._finder: PeerFinder | None = None
        self._build_connections(network, shared_secret, rule)
        self._build_protocols(named_relays, relay_limits)

    @property
    def peer_id(self) -> PeerId:
        return self._identity.peer_id

    @property
    def identity(self) -> Identity:
        return self._identity

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Others can dial this node there. Each is fit for their `initial_peers`.

        They change as the node learns where it is seen, and as it takes or loses relays.
        """
        return self._reachability.addresses

    @property
    def reachability(self) -> Reachability:
        return self._reachability.reachability

    @property
    def relay_usage(self) -> RelayUsage:
        """This is what the node carries for others."""
        return self._traversal.relay_usage

    @property
    def peers(self) -> tuple[PeerId, ...]:
        """These peers are connected now."""
        return self._connections.pool.peers

    @property
    def protocols(self) -> tuple[str, ...]:
        """These are the ids of the protocols that this node serves."""
        return self._router.protocols

    @property
    def runtime(self) -> Runtime:
        return self._runtime

    @property
    def initial_peers(self) -> tuple[Address, ...]:
        """These are those that were given, less any that turned out to be this node's own."""
        return self._seeds

    @property
    def is_open(self) -> bool:
        """Tells whether it was started with `admission="open"`."""
        return isinstance(self._address_policy, OpenSwarmPolicy)

    def is_connected(self, peer_id: PeerId) -> bool:
        """Tells whether a stream to the peer can be opened with no dial."""
        return self._connections.pool.usable(peer_id) is not None

    def is_relayed(self, peer_id: PeerId) -> bool:
        """Tells whether new streams to a connected peer go through a relay."""
        return self.relay_to(peer_id) is not None

    def relay_to(self, peer_id: PeerId) -> PeerId | None:
        """Returns the relay through which new streams to a connected peer go, if there is one."""
        connection = self._connections.pool.usable(peer_id)
        return connection.socket.relay if connection else None

    def watch_addresses(self) -> AsyncGenerator[tuple[Address, ...], None]:
        """Yields `addresses` now, and whenever they or `reachability` change, until the end."""
        self._require_open()
        return self._reachability.watch()

    async def connect(self, addresses: Addresses | PeerId) -> PeerId:
        """Connects to one peer, at the first of its `addresses` that works, and returns its id.

        The id alone will do, as a `PeerId` or its text, if the node runs a DHT.
        """
        if (peer_id := _bare_peer_id(addresses)) is not None:
            await self._call(self._connection_to(self._require_other(peer_id)))
            return peer_id
        parsed = parse_addresses("addresses", addresses)
        named = {address.peer_id for address in parsed if address.peer_id}
        if not parsed or len(named) > 1:
            raise UsageError("connect() takes one or more addresses of a single peer")
        self._address_policy.take_named("addresses", parsed)
        if not named:
            try:
                return (await self._call(self._dialler.dial(parsed))).peer_id
            except DialError as error:
                if error.first(OwnAddressError):
                    raise UsageError("a node cannot connect to itself") from None
                raise error.for_users() from None
        peer_id = self._require_other(named.pop())
        self.add_addresses(peer_id, parsed)
        await self._call(self._dialler.connection_to(peer_id))
        return peer_id

    async def connect_by_detour(self, peer_id: PeerId) -> None:
        """Connects to a peer that this node cannot dial, through one that is connected to both.

        It asks two of this node's peers, and others at the next call. They need no reservation, but
        must be acting as relays. A direct connection replaces the circuit once one can be made.
        """
        await self._call(self._traversal.connect_by_detour(self._require_other(peer_id)))

    def add_addresses(self, peer_id: PeerId, addresses: Addresses) -> None:
        """Notes where a peer may be dialled, for when a stream to it is opened."""
        parsed = parse_addresses("addresses", addresses, dialled=False)
        self._dialler.add_addresses(_require_peer_id(peer_id), list(filter(is_dialable, parsed)))

    def vet_addresses(self, teller: PeerId, addresses: Iterable[Address]) -> tuple[Address, ...]:
        """Returns those of the addresses that the connected peer `teller` has the right to name.

        That is all of them, unless the swarm is open. There a loopback or private address from
        `Address.decode_all` is dialled only after a peer that is itself as near has named it.
        """
        return self._address_policy.take_heard(self._connections.pool.place_of(teller), addresses)

    def set_peer_finder(self, finder: PeerFinder | None) -> None:
        """Names whom to ask for a peer's addresses when the known ones fail. A DHT sets itself."""
        self._finder = finder

    async def open_stream(self, peer_id: PeerId, protocol: str, *, lazy: bool = False) -> Stream:
        """Opens a raw stream over the connection to `peer_id`, dialling it if need be.

        If the peer does not serve `protocol`, this or the stream's first use raises
        `UnsupportedProtocolError`. A connection's first stream of each protocol waits a round trip
        for the answer, unless it is `lazy`.
        """
        require_protocol(protocol)
        while True:
            connection = await self._settled_connection(peer_id)
            if stream := await connection.session.open_stream(protocol, lazy=lazy):
                return stream

    def add_handler(self, protocol: str, handler: StreamHandler) -> None:
        """Calls `handler` with each stream that a peer opens for `protocol`.

        The stream is closed when the handler returns, and reset if it raises.
        """
        self._router.add(protocol, handler)

    async def remove_handler(self, protocol: str) -> None:
        """Stops serving `protocol`, and cancels its running handlers."""
        await self._router.remove(protocol)

    def serve(self, service: Service, *, namespace: str | None = None) -> None:
        """Lets peers call `service`. Instances of one service need different namespaces."""
        protocol = protocol_id(type(service), namespace)
        self._router.add(protocol, handler_for(service, self._limits.rpc))

    async def stop_serving(self, service: Service, *, namespace: str | None = None) -> None:
        """Undoes `serve`, and cancels the calls that are running."""
        await self.remove_handler(protocol_id(type(service), namespace))

    async def ping(self, peer_id: PeerId) -> float:
        """Returns the time of one round trip, in seconds."""
        async with deadline(
            self._limits.protocols.query_seconds, lambda: f"{peer_id} did not answer a ping"
        ):
            connection = await self._settled_connection(peer_id)
            async with contextlib.nullcontext() if connection.is_peergrad else connection.pinging:
                with await self.open_stream(peer_id, _ping.PROTOCOL) as stream:
                    return await _ping.ask(stream, self._runtime)

    async def identify(self, peer_id: PeerId) -> PeerInfo:
        """Asks a peer to describe itself, and notes its addresses."""
        seconds = self._limits.protocols.query_seconds
        async with deadline(seconds, lambda: f"{peer_id} did not identify itself"):
            info = await _identify.ask(await self._settled_connection(peer_id), seconds)
        self.add_addresses(peer_id, info.addresses)
        return info

    async def can_be_dialled_by(self, peer_id: PeerId) -> bool:
        """Has a peer try a new connection to this node's `addresses`.

        One that is too busy for that raises `BrokenStreamError`, and may be asked again.
        """
        connection = await self._call(self._connection_to(self._require_other(peer_id)))
        return await self._call(self._reachability.probe.can_be_dialled_by(connection))

    async def measure_bandwidth(self, peer_id: PeerId) -> Bandwidth:
        """Sends to a peer and then takes from it, for 3 s or 64 MiB each."""
        clock, limits = self._runtime.clock, self._limits.protocols
        seconds = limits.perf_sample_seconds
        async with deadline(limits.perf_seconds, lambda: f"{peer_id} did not finish a measurement"):
            with await self.open_stream(peer_id, _perf.PROTOCOL) as stream:
                up = await _perf.measure_upload(stream, clock, seconds)
            with await self.open_stream(peer_id, _perf.PROTOCOL) as stream:
                return Bandwidth(up=up, down=await _perf.measure_download(stream, clock, seconds))

    def _build_connections(
        self, network: Network, secret: Secret | None, rule: Admission | None
    ) -> None:
        runtime, tasks, limits = self._runtime, self._tasks, self._limits
        self._router = Router(limits.connections)
        self._enforcer = _enforcer.AdmissionEnforcer(rule, runtime, tasks, limits.admission)
        self._connections = ConnectionManager(
            self._identity,
            network,
            runtime,
            tasks,
            secret=secret,
            enforcer=self._enforcer,
            address_policy=self._address_policy,
            on_stream=self._router.route,
            limits=limits.connections,
            muxer_limits=limits.muxer,
            socket_limits=limits.socket,
            bulk_limits=limits.bulk,
        )
        relayed = partial(open_circuit, limits=limits.nat)
        self._dialler = Dialler(
            self.peer_id, self._connections, network, runtime, tasks, relayed, limits.connections
        )
        self._connections.on_connection.append(self._dialler.note_connection)

    def _build_protocols(self, relays: Sequence[Address], relay_limits: RelayLimits | None) -> None:
        router, limits = self._router, self._limits.protocols
        self._traversal = NatTraversal(
            self.peer_id,
            self._connections,
            self._dialler,
            router,
            self._runtime,
            self._tasks,
            listens=bool(self._listen),
            relays=relays,
            relay_limits=relay_limits,
            limits=self._limits.nat,
        )
        self._reachability = self._traversal.tracker
        router.add_with_connection(_enforcer.PROTOCOL, self._receive_credentials)
        router.add_with_connection(_chunks.PROTOCOL, self._connections.subflows.answer)
        router.add(_perf.PROTOCOL, _perf.PerfServer(limits).answer)
        router.add(_ping.PROTOCOL, partial(_ping.answer, limits=limits), for_relay_only=True)
        router.add_with_connection(_identify.PROTOCOL, self._answer_identify, for_relay_only=True)

    async def _open(self) -> None:
        self._enforcer.open(self.peer_id)
        self._connections.subflows.open()
        listeners = [(one, await self._bind(one)) for one in self._listen]
        bound = [each for _, addresses in listeners for each in addresses]
        chosen = [each for each in bound if any(each.host == one.host for one in self._listen)]
        self._reachability.listen(
            ListenAddresses(listening=tuple(bound), chosen=tuple(chosen), announced=self._announce)
        )
        if self._port_mapper is not None:
            # A wildcard is passed as it is, since the machine's addresses may change under it.
            listening = [
                replace(one, port=each.port) if is_wildcard(one) else each
                for one, addresses in listeners
                for each in addresses
            ]
            on_change = self._reachability.probe.note_mapping
            await self._port_mapper.open(listening, on_change, self._tasks)
        if self._seeds:
            self._seeds = await join(
                self._dialler, self._seeds, self._tasks, self._limits.connections
            )
        await self._reachability.open(self._seeds)
        self._tasks.spawn_vital(self._keep_pushing_addresses())

    async def _bind(self, address: Address) -> tuple[Address, ...]:
        try:
            return await self._connections.listen(address)
        except UsageError:
            if self._chose_where_to_listen or address.kind != "ip6":
                raise
            return ()  # This machine has no IPv6.

    async def _close(self) -> None:
        self._reachability.close()
        await self._enforcer.close()
        await self._connections.close_circuits()
        await self._router.close()
        await self._connections.close()
        if self._port_mapper is not None:
            await self._port_mapper.close()

    async def _settled_connection(self, peer_id: PeerId) -> Connection:
        """Gives a hole punch a little time to replace a new circuit."""
        self._require_other(peer_id)
        while True:
            self._require_open()
            connection = await self._connection_to(peer_id)
            await self._traversal.puncher.give_time(connection)
            if not connection.session.retired:
                return connection

    async def _connection_to(self, peer_id: PeerId) -> Connection:
        try:
            return await self._dialler.connection_to(peer_id)
        except UnreachableError:
            # The lookup may find a peer that vouches for an address which was barred.
            known = self._dialler.addresses_of(peer_id)
            tried = [each for each in known if not self._address_policy.is_barred(each)]
            found = await self._call(self._finder(peer_id)) if self._finder else ()
            parsed = parse_addresses("the peer finder", found, dialled=False)
            fresh = [each for each in parsed if each.with_peer(peer_id) not in tried]
            if not fresh and not self.is_connected(peer_id):
                raise
        self.add_addresses(peer_id, fresh)
        return await self._dialler.connection_to(peer_id)

    async def _answer_identify(self, stream: Stream, connection: Connection) -> None:
        protocols = self._traversal.worth_naming(self._router.protocols_for(connection))
        await _identify.answer(stream, connection, self.peer_id, self.addresses, protocols)

    async def _keep_pushing_addresses(self) -> None:
        """Other stacks learn of a change only in this way. Our own peers have the DHT."""
        told = self.addresses
        async for addresses in self._reachability.watch():
            for connection in self._connections.pool.connections if addresses != told else ():
                if not connection.is_peergrad:
                    self._tasks.spawn(self._push_identify(connection))
            told = addresses

    async def _push_identify(self, connection: Connection) -> None:
        with contextlib.suppress(NetworkError, PeerError):
            async with deadline(self._limits.protocols.query_seconds, "the push was not taken"):
                with await connection.open_own_stream(_identify.PUSH) as stream:
                    await self._answer_identify(stream, connection)

    async def _receive_credentials(self, stream: Stream, connection: Connection) -> None:
        await self._enforcer.receive_update(stream, connection.session)

    def _require_other(self, peer_id: PeerId) -> PeerId:
        if _require_peer_id(peer_id) == self.peer_id:
            raise UsageError("a node cannot connect to itself")
        return peer_id


def _require_peer_id(given: object) -> PeerId:
    if not isinstance(given, PeerId):
        shown = redact(given) if isinstance(given, str | bytes) else given
        raise UsageError(f"peer_id must be a PeerId, not {shown!r:.80}; for text, use PeerId.parse")
    return given


def _bare_peer_id(given: object) -> PeerId | None:
    if isinstance(given, str):
        with contextlib.suppress(UsageError):
            return PeerId.parse(given.strip().removeprefix("/p2p/"))
    return given if isinstance(given, PeerId) else None
