"""Decides which hosts a node may be connected with, for every dial and every accepted socket.

A node with a secret or a rule goes anywhere, since it admits only peers that it trusts. One with
neither stays on loopback. One in an open swarm lets no stranger aim it at its own network.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from peergrad.p2p._admission._limits import AdmissionLimits
from peergrad.p2p._admission._secret import how_to_make_one
from peergrad.p2p._base._address import Address, is_from_peer
from peergrad.p2p._base._errors import AdmissionError, UnreachableError
from peergrad.p2p._base._scope import Scope, scope_of
from peergrad.p2p._transport._network import Network, needs_admission, resolve
from peergrad.p2p._wire_pb2 import Admittance
from peergrad.utils import ExpiringStore, Runtime, UsageError


class AddressPolicy:
    """Allows every address, as a node with a secret or a rule may. Its subclasses narrow that."""

    extent: Admittance.Extent = Admittance.UNSTATED
    """The node tells its peers this in the handshake."""

    def __init__(self, network: Network, runtime: Runtime) -> None:
        self._network = network
        self._runtime = runtime

    def take_named(self, option: str, addresses: Iterable[Address]) -> None:
        """Takes the addresses that the user has named, or raises `UsageError`."""

    def take_heard(
        self, source: Address | None, addresses: Iterable[Address]
    ) -> tuple[Address, ...]:
        """Returns those that a peer at `source`, or at an unknown place, has the right to name."""
        return tuple(addresses)

    def is_barred(self, address: Address) -> bool:
        """Tells whether the address may be dialled only once somebody has vouched for it."""
        return False

    async def targets_of(self, address: Address) -> Sequence[Address]:
        """Returns where to dial for `address`, or raises `UnreachableError`."""
        return [address]

    def accepts(self, remote: Address | None) -> bool:
        return True

    def check_peer(self, extent: Admittance.Extent) -> None:
        """Raises `AdmissionError` for a peer whose swarm this node must stay out of."""

    def check_relay(self, extent: Admittance.Extent) -> None:
        """Raises `UnreachableError` for a relay whose circuits this node must not use."""

    async def resolve(self, address: Address) -> Sequence[Address]:
        """The result is dialled in place of the name, so a second answer cannot differ."""
        if scope_of(address) is not None:
            return [address]
        return await self._runtime.offload(partial(resolve, self._network, address))


class LoopbackPolicy(AddressPolicy):
    """Keeps a node on loopback that would admit anyone, though nobody asked for that."""

    extent = Admittance.LOOPBACK

    def take_named(self, option: str, addresses: Iterable[Address]) -> None:
        for address in addresses:
            if not is_from_peer(address) and not self._is_loopback(address):
                raise UsageError(f"{option}: {address} is beyond loopback, {_advice()}")

    async def targets_of(self, address: Address) -> Sequence[Address]:
        if not _are_loopback(targets := await self.resolve(address)):
            raise UnreachableError(f"it is beyond loopback, {_advice()}")
        return targets

    def accepts(self, remote: Address | None) -> bool:
        return remote is not None and _are_loopback([remote])

    def check_peer(self, extent: Admittance.Extent) -> None:
        # It would pass our records and our model on, to peers that we could not even dial.
        if extent == Admittance.BEYOND:
            raise AdmissionError(f"the swarm goes beyond loopback, {_advice()}")

    def check_relay(self, extent: Admittance.Extent) -> None:
        # The far end of a circuit could claim anything, so only the relay's own word counts.
        if extent != Admittance.LOOPBACK:
            raise UnreachableError(f"the relay may lead beyond loopback, {_advice()}")

    def _is_loopback(self, address: Address) -> bool:
        if address.is_loopback:
            return True
        with contextlib.suppress(OSError):
            # It blocks, but the node has to know before it opens a socket.
            return _are_loopback(resolve(self._network, address))
        return False


class OpenSwarmPolicy(AddressPolicy):
    """Dials what a peer names only if it is global, or the user or a peer as near has named it.

    That holds by whichever route the address came, so a service need only vouch for what it can.
    """

    extent = Admittance.BEYOND

    def __init__(self, network: Network, runtime: Runtime, limits: AdmissionLimits) -> None:
        super().__init__(network, runtime)
        self._limits = limits
        self._vouched: ExpiringStore[tuple[str, int], bool] = ExpiringStore(
            max_size=limits.max_vouched_addresses, clock=runtime.clock
        )

    def take_named(self, option: str, addresses: Iterable[Address]) -> None:
        for address in addresses:
            if not is_from_peer(address):
                self._vouch_for(address)

    def take_heard(
        self, source: Address | None, addresses: Iterable[Address]
    ) -> tuple[Address, ...]:
        # A circuit hides where its far end is.
        nearest = scope_of(source) if source and not source.relay else None
        kept = []
        for address in addresses:
            # A name is never vouched for, since its owner can point it anywhere later.
            if (scope := scope_of(address)) is None or scope == Scope.GLOBAL:
                kept.append(address)
            elif nearest is not None and scope >= nearest:
                self._vouch_for(address)
                kept.append(address)
        return tuple(kept)

    def is_barred(self, address: Address) -> bool:
        return scope_of(address) not in (None, Scope.GLOBAL) and not self._is_vouched(address)

    async def targets_of(self, address: Address) -> Sequence[Address]:
        if self._is_vouched(address):
            return [address]
        if targets := [t for t in await self.resolve(address) if scope_of(t) == Scope.GLOBAL]:
            return targets
        raise UnreachableError(
            "it is not public, and an open swarm takes such an address only from the user or from "
            "a peer on that network"
        )

    def _vouch_for(self, address: Address) -> None:
        self._vouched.set((address.host, address.port), True, ttl=self._limits.vouched_seconds)

    def _is_vouched(self, address: Address) -> bool:
        return not is_from_peer(address) or (address.host, address.port) in self._vouched


def choose_address_policy(
    network: Network,
    runtime: Runtime,
    named: Mapping[str, Sequence[Address]],
    *,
    is_open: bool,
    has_secret: bool,
    has_rule: bool,
    limits: AdmissionLimits,
) -> AddressPolicy:
    """`named` holds the addresses in the node's options. It raises if they need admission."""
    policy: AddressPolicy
    if is_open:
        policy = OpenSwarmPolicy(network, runtime, limits)
    elif has_secret or has_rule or not needs_admission(network):
        policy = AddressPolicy(network, runtime)
        goes_far = not all(each.is_loopback for group in named.values() for each in group)
        # A secret turns a node that has none away by itself, with a better reason.
        if has_rule and not has_secret and goes_far:
            policy.extent = Admittance.BEYOND
    else:
        policy = LoopbackPolicy(network, runtime)
    for option, addresses in named.items():
        policy.take_named(option, addresses)
    return policy


def _are_loopback(addresses: Iterable[Address]) -> bool:
    return all(scope_of(address) == Scope.LOOPBACK for address in addresses)


def _advice() -> str:
    return (
        "and with no secret, strangers could read or replace the model. "
        f"Make one with `{how_to_make_one()}`, and give every peer that file as "
        'secret=Path("swarm.secret") or --secret-file swarm.secret. '
        'For a public swarm, pass admission="open" or --open'
    )
