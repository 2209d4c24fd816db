"""The doctor tries each seed, and then joins through them as a trainer would."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from peergrad.dht import AsyncDHT
from peergrad.p2p import Address, AsyncNode, Bandwidth, NodeOptions, PeerId, Reachability
from peergrad.utils import NetworkError, PeerError, PeergradError

PINGS = 3
# A dial back takes 5 s to fail, and a relay may have to be found after that.
VERDICT_SECONDS = 15.0


@dataclass(frozen=True, kw_only=True)
class SeedAnswer:
    """Describes a seed that answered and admitted us."""

    addresses: Sequence[Address]
    peer_id: PeerId
    round_trip: float
    runs_dht: bool
    sees_us_at: Address | None


@dataclass(frozen=True, kw_only=True)
class SeedFailure:
    """Says why a seed could not be reached, or why one side refused the other."""

    addresses: Sequence[Address]
    error: PeergradError


@dataclass(frozen=True, kw_only=True)
class JoinedNode:
    """Describes our own node, once it has joined the swarm."""

    reachability: Reachability
    addresses: Sequence[Address]
    bandwidth: Bandwidth | PeergradError
    """It is measured to the nearest seed."""

    @property
    def is_reachable(self) -> bool:
        return self.reachability in (Reachability.DIRECT, Reachability.RELAYED)


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Holds all that the checks found. `joined` is None if the node could not join."""

    seeds: Sequence[SeedAnswer | SeedFailure]
    joined: JoinedNode | None = None
    join_error: PeergradError | None = None


async def examine(seeds: Sequence[Address], options: NodeOptions) -> Findings:
    dials_only = NodeOptions(listen=(), announce=(), port_mapping=False, relays=())
    async with AsyncNode(**(options | dials_only)) as probe:
        groups = Address.group_by_peer(seeds)
        results = await asyncio.gather(*(_try(probe, addresses) for addresses in groups))
    useful = [each for each in results if isinstance(each, SeedAnswer) and each.runs_dht]
    if not useful:
        return Findings(seeds=results)
    try:
        return Findings(seeds=results, joined=await _join(useful, options))
    except (NetworkError, PeerError) as error:
        return Findings(seeds=results, join_error=error)


async def _try(probe: AsyncNode, addresses: Sequence[Address]) -> SeedAnswer | SeedFailure:
    try:
        peer_id = await probe.connect(addresses)
        round_trip = min([await probe.ping(peer_id) for _ in range(PINGS)])
        info = await probe.identify(peer_id)
    except (NetworkError, PeerError) as error:
        return SeedFailure(addresses=addresses, error=error)
    return SeedAnswer(
        addresses=addresses,
        peer_id=peer_id,
        round_trip=round_trip,
        runs_dht=any(each.startswith("/peergrad/dht/") for each in info.protocols),
        sees_us_at=info.observed_address,
    )


async def _join(seeds: Sequence[SeedAnswer], options: NodeOptions) -> JoinedNode:
    async with AsyncDHT([each for seed in seeds for each in seed.addresses], **options) as dht:
        node, nearest = dht.node, min(seeds, key=lambda seed: seed.round_trip)
        await _wait_for_verdict(node)
        bandwidth: Bandwidth | PeergradError
        try:
            bandwidth = await node.measure_bandwidth(await node.connect(nearest.addresses))
        except (NetworkError, PeerError) as error:
            bandwidth = error
        return JoinedNode(
            reachability=node.reachability, addresses=node.addresses, bandwidth=bandwidth
        )


async def _wait_for_verdict(node: AsyncNode) -> None:
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(VERDICT_SECONDS),
            contextlib.aclosing(node.watch_addresses()) as changes,
        ):
            async for _ in changes:
                if node.reachability != Reachability.UNKNOWN:
                    return
