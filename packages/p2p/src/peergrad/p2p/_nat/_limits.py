"""Defines the bounds and timeouts of NAT traversal."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NatLimits:
    """Users do not set these. What a node gives to others as a relay is in `RelayLimits`."""

    identify_seconds: float = 30.0
    """A live peer answers at once."""

    dial_back_seconds: float = 20.0
    max_dial_backs: int = 32
    """Each holds a socket for every address, for seconds if nothing answers there."""
    max_dial_backs_per_peer: int = 2
    max_dial_back_addresses: int = 4

    max_probe_servers: int = 3
    """So many peers are asked at once whether they can dial this node."""
    first_probe_retry_seconds: float = 0.25
    """A probe with no result is repeated soon, since a seed that many join at once is busy."""
    first_probe_pause_seconds: float = 15.0
    """One with a result is repeated ever more rarely, and after a lost connection."""
    last_probe_pause_seconds: float = 600.0
    min_probe_pause_seconds: float = 2.0
    doubt_seconds: float = 1.0
    """Behind a NAT, a dial back takes seconds to fail. After this long we turn to relays."""
    first_reservation_seconds: float = 3.0
    """Starting then waits this much longer for a first reservation."""

    detour_relays: int = 2
    """So many peers are asked in one attempt at a way round a link that fails."""
    relay_request_seconds: float = 15.0
    circuit_idle_seconds: float = 120.0
    """An idle circuit ends, since it keeps the relay from trimming its two connections."""
    reservation_seconds: int = 3600
    """As a relay, this node grants a reservation for this long."""
    wanted_relays: int = 2
    """With two, peers still have an address that works when one relay dies."""
    max_addresses_per_relay: int = 3
    relay_ping_seconds: float = 10.0
    """The ping keeps our NAT's mapping alive, and shows up a relay that has gone silent."""
    renewal_seconds: float = 300.0
    """We renew sooner for an early expiry, and never later, since the relay's clock may differ."""
    first_relay_pause_seconds: float = 0.5
    """A relay that fails is left alone this long, and twice as long each further time."""
    last_relay_pause_seconds: float = 120.0
    max_remembered_relays: int = 1024
    remembered_relay_seconds: float = 24 * 3600.0

    router_search_seconds: int = 2
    router_request_seconds: int = 3
    mapping_lease_seconds: int = 3600
    """The router ends a mapping after this long, so a node that is killed leaves none for good."""
    mapping_renewal_seconds: float = 300.0
    """A router that has restarted has its mapping again within this time."""
    mapping_attempts: int = 4
    """The first asks for the port that we listen on, and the rest for random ones."""

    punch_attempts: int = 3
    punch_seconds: float = 30.0
    """It bounds the planning of one attempt."""
    punch_pause_seconds: float = 600.0
    """After all attempts have failed, the circuit serves this long before the next ones."""
    direct_wait_seconds: float = 1.0
    """A stream stays where it was opened, so the first ones wait for a direct connection."""
    direct_wait_round_trips: int = 12
    """They also wait for the round trips that making one takes."""
    max_direct_wait_seconds: float = 5.0
    head_start_seconds: float = 0.25
    """A plain dial goes ahead of the hole punch, if the peer has addresses of its own."""
    head_start_round_trips: int = 4
