"""Keeps a few peers' addresses in a file, so that a restart can join though the seed is gone."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from peergrad.dht._api._dht import AsyncDHT
from peergrad.p2p import Address
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.dht")

MAX_PEERS = 16
CHECK_SECONDS = 2.0


class PeerCache:
    """The file is a plain list of addresses. Losing it costs nothing while a seed is up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.addresses: tuple[Address, ...] = ()
        try:
            self.addresses = Address.parse_all(path) if path.exists() else ()
        except (UsageError, OSError) as error:
            logger.warning("ignoring the peers that were remembered: %s", error)

    async def keep_current(self, dht: AsyncDHT) -> None:
        """Returns when the table closes, or when the file cannot be written."""
        while not dht.closed:
            if (addresses := self._merged(dht.known_addresses)) != self.addresses:
                try:
                    await dht.node.runtime.offload(partial(self._write, addresses))
                except OSError as error:
                    logger.warning("cannot remember peers in %s: %s", self._path, error.strerror)
                    return
                self.addresses = addresses
            await asyncio.sleep(CHECK_SECONDS)

    def _merged(self, known: Sequence[Address]) -> tuple[Address, ...]:
        """Lost peers stay while there is room, since it may be we who are cut off."""
        # In an open swarm, a stranger's host name could later lead into the user's own network.
        known = [address for address in known if address.kind.startswith("ip")]
        live = {address.peer_id for address in known}
        lost = [address for address in self.addresses if address.peer_id not in live]
        peers = Address.group_by_peer([*known, *lost])[:MAX_PEERS]
        return tuple(address for addresses in peers for address in addresses)

    def _write(self, addresses: Sequence[Address]) -> None:
        draft = self._path.with_name(f"{self._path.name}.draft")
        draft.write_text("".join(f"{address}\n" for address in addresses), encoding="utf-8")
        draft.replace(self._path)
