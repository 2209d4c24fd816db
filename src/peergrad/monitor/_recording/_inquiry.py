"""When it hears no peer of the run, the monitor asks the swarm whether that is its own fault."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from peergrad.optim import AsyncProgressTracker, RunListing
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import NetworkError, PeerError, wait_at_most

PINGED_PEERS = 8
PING_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    """This is what the swarm has answered."""

    reaches_swarm: bool
    runs: Mapping[str, RunListing] = field(default_factory=dict)
    silent_peers: int = 0
    """The DHT lists so many peers of our run."""


async def inquire(node: AsyncNode, tracker: AsyncProgressTracker) -> Inquiry:
    # A node with no initial peers is where the swarm meets, and a DHT answers even when alone.
    if not node.initial_peers or await _any_peer_answers(node):
        with contextlib.suppress(NetworkError, PeerError):
            runs, silent = await tracker.list_runs(), await tracker.find_silent_peers()
            return Inquiry(reaches_swarm=True, runs=runs, silent_peers=len(silent))
    return Inquiry(reaches_swarm=False)


async def _any_peer_answers(node: AsyncNode) -> bool:
    """A connection outlives its route by a while, so only an answer counts."""
    peers = node.runtime.random.sample(node.peers, min(len(node.peers), PINGED_PEERS))
    return any(await asyncio.gather(*(_answers(node, peer) for peer in peers)))


async def _answers(node: AsyncNode, peer: PeerId) -> bool:
    try:
        return await wait_at_most(PING_SECONDS, node.ping(peer))
    except (NetworkError, PeerError):
        return False
