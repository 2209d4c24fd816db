"""Keeps a few peers' addresses in a file, so that a restart can join though the seed is gone."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from peergrad.dht._api._dht import AsyncDHT
from peergrad.p2p import Address
from peergrad.utils import UsageError, file_kind, read_text_file

logger = logging.getLogger("peergrad.dht")

MAX_PEERS = 16
CHECK_SECONDS = 2.0
HEADING = "# Met through:"


class PeerCache:
    """The file is a plain list of addresses. Losing it costs nothing while a seed is up."""

    def __init__(self, path: Path, seeds: Sequence[Address] = ()) -> None:
        self._path = path
        # Peers that were met through other seeds may be of another swarm, and must not be joined.
        # Ids are left out, since a seed with no key file gets a new one at each start.
        places = sorted({f"{seed.host}:{seed.port}" for seed in seeds})
        self._heading = f"{HEADING} {' '.join(places) or 'nobody'}"
        self.addresses: tuple[Address, ...] = ()
        try:
            known = Address.parse_all(path) if file_kind(path) else ()
            heading = read_text_file("peer cache", path).splitlines()[0] if known else ""
            if heading == self._heading or not heading.startswith(HEADING):
                self.addresses = known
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
        lines = self._heading, *addresses
        draft.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        draft.replace(self._path)
