"""Gives a node's options their types, checks and defaults."""

import os
from typing import TypedDict

from peergrad.p2p._admission._rule import Admission, Open, PeerFilter
from peergrad.p2p._base._address import Address, Addresses, parse_addresses
from peergrad.p2p._base._identity import Identity
from peergrad.p2p._nat._relay_limits import RelayLimits
from peergrad.p2p._transport._network import Network
from peergrad.utils import Runtime, UsageError


class NodeOptions(TypedDict, total=False):
    """Lists the keywords of `AsyncNode`, for the classes that pass them on."""

    listen: Addresses | None
    announce: Addresses
    port_mapping: bool
    relays: Addresses
    act_as_relay: RelayLimits | bool
    identity: Identity | str | os.PathLike[str] | None
    secret: str | bytes | os.PathLike[str] | None
    admission: Admission | PeerFilter | Open | None
    network: Network | None
    runtime: Runtime | None


def parse_direct(name: str, given: object, *, dialled: bool = True) -> tuple[Address, ...]:
    addresses = parse_addresses(name, given, dialled=dialled, from_files=True)
    if circuits := [address for address in addresses if address.relay]:
        raise UsageError(f"{name} takes no address through a relay, such as {circuits[0]}")
    return addresses


def parse_relays(given: object) -> tuple[Address, ...]:
    relays = parse_direct("relays", given)
    if bare := [address for address in relays if address.peer_id is None]:
        raise UsageError(f"relays: {bare[0]} lacks its /p2p/ part")
    return relays


def default_listen(seeds: tuple[Address, ...]) -> list[str]:
    remote = [seed for seed in seeds if not seed.is_loopback]
    if not remote:
        return ["127.0.0.1:0"]
    only_ipv4 = all(seed.kind.endswith("4") for seed in remote)
    return ["0.0.0.0:0"] if only_ipv4 else ["0.0.0.0:0", "[::]:0"]


def load_identity(identity: object, runtime: Runtime) -> Identity:
    if identity is None:
        return Identity(random=runtime.random)
    if isinstance(identity, Identity):
        return identity
    if isinstance(identity, str | os.PathLike):
        return Identity.from_file(identity)
    raise UsageError(f"identity must be an Identity or a path, not {type(identity).__name__}")
