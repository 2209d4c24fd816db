"""`--peers` tries a script in a swarm of its own, with a seed and a monitor in the launcher."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from peergrad.dht import DHT, AsyncDHT
from peergrad.launcher._settings import bare_environment, variable_of
from peergrad.monitor import DEFAULT_PORT, import_monitor, open_socket
from peergrad.p2p import AsyncNode, Node
from peergrad.utils import NetworkError, PeerError, UsageError

logger = logging.getLogger("peergrad.launcher")

SEARCH_SECONDS = 0.5
_BULLETINS = re.compile(r"/peergrad/bulletins/[0-9]+/(.+)")


@contextlib.contextmanager
def local_swarm(peers: int, *, ranks: int) -> Iterator[list[dict[str, str]]]:
    """Yields the environment of each peer."""
    secret = secrets.token_hex()  # Other users of this machine can reach loopback too.
    threads = max((os.cpu_count() or 1) // (peers * ranks), 1)
    with (
        tempfile.TemporaryDirectory(prefix="peergrad-") as keys,
        _open_page_socket() as listener,
        # It is meant to be a new swarm, whatever the environment names.
        Node(secret=secret) as node,
        DHT(node=node) as seed,
    ):
        seed.node.submit(_monitor(seed.core, listener))
        shared = {
            "OMP_NUM_THREADS": str(threads),
            **bare_environment(),
            variable_of("initial_peers"): str(seed.addresses[0]),
            variable_of("secret"): secret,
        }
        yield [
            {
                **shared,
                variable_of("identity"): str(Path(keys, f"{index}.key")),
                variable_of("local_peer"): str(index),
            }
            for index in range(peers)
        ]


def _open_page_socket() -> socket.socket:
    try:
        return open_socket(DEFAULT_PORT)
    except UsageError:
        return open_socket(0)


async def _monitor(dht: AsyncDHT, listener: socket.socket) -> None:
    """Only the script knows its run's id, so the monitor starts once a peer has begun one."""
    try:
        run_id = await _first_run_of(dht.node)
        # In a thread, since importing torch would keep the seed from answering for seconds.
        monitor = await dht.node.runtime.offload(import_monitor)
        async with monitor(dht, run_id, listener) as started:
            logger.info("the monitor of %r is at %s", run_id, started.url)
            await started.wait_closed()
    except Exception as error:  # Nobody waits for this task, and the peers can do without it.
        if not dht.closed:
            logger.warning("the monitor has failed: %r", error)


async def _first_run_of(node: AsyncNode) -> str:
    while True:
        await asyncio.sleep(SEARCH_SECONDS)
        for peer in node.peers:
            with contextlib.suppress(NetworkError, PeerError):
                for match in map(_BULLETINS.fullmatch, (await node.identify(peer)).protocols):
                    if match:
                        return unquote(match[1])
