"""Trying the seeds, then joining through them as a trainer would."""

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
class Answer:
    """From a seed that answered, and admitted us."""

    addresses: Sequence[Address]
    peer_id: PeerId
    round_trip: float
    runs_dht: bool
    sees_us_at: Address | None


@dataclass(frozen=True, kw_only=True)
class Failure:
    addresses: Sequence[Address]
    error: PeergradError


@dataclass(frozen=True, kw_only=True)
class Place:
    """Ours in the swarm."""

    reachability: Reachability
    addresses: Sequence[Address]
    bandwidth: Bandwidth | PeergradError
    """To the nearest seed."""

    @property
    def is_reachable(self) -> bool:
        return self.reachability in (Reachability.DIRECT, Reachability.RELAYED)


@dataclass(frozen=True, kw_only=True)
class Findings:
    seeds: Sequence[Answer | Failure]
    place: Place | None = None
    join_error: PeergradError | None = None


async def examine(seeds: Sequence[Address], options: NodeOptions) -> Findings:
    async with AsyncNode(**(options | NodeOptions(listen=(), announce=(), relays=()))) as scout:
        groups = Address.group_by_peer(seeds)
        results = await asyncio.gather(*(_try(scout, addresses) for addresses in groups))
    useful = [each for each in results if isinstance(each, Answer) and each.runs_dht]
    if not useful:
        return Findings(seeds=results)
    try:
        return Findings(seeds=results, place=await _join(useful, options))
    except (NetworkError, PeerError) as error:
        return Findings(seeds=results, join_error=error)


async def _try(scout: AsyncNode, addresses: Sequence[Address]) -> Answer | Failure:
    try:
        peer_id = await scout.connect(addresses)
        round_trip = min([await scout.ping(peer_id) for _ in range(PINGS)])
        info = await scout.identify(peer_id)
    except (NetworkError, PeerError) as error:
        return Failure(addresses=addresses, error=error)
    return Answer(
        addresses=addresses,
        peer_id=peer_id,
        round_trip=round_trip,
        runs_dht=any(each.startswith("/peergrad/dht/") for each in info.protocols),
        sees_us_at=info.observed_address,
    )


async def _join(seeds: Sequence[Answer], options: NodeOptions) -> Place:
    async with AsyncDHT([each for seed in seeds for each in seed.addresses], **options) as dht:
        node, nearest = dht.node, min(seeds, key=lambda seed: seed.round_trip)
        await _wait_for_verdict(node)
        bandwidth: Bandwidth | PeergradError
        try:
            bandwidth = await node.measure_bandwidth(await node.connect(nearest.addresses))
        except (NetworkError, PeerError) as error:
            bandwidth = error
        return Place(reachability=node.reachability, addresses=node.addresses, bandwidth=bandwidth)


async def _wait_for_verdict(node: AsyncNode) -> None:
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(VERDICT_SECONDS),
            contextlib.aclosing(node.watch_addresses()) as changes,
        ):
            async for _ in changes:
                if node.reachability != Reachability.UNKNOWN:
                    return
