"""What a newcomer can learn about the peers that the DHT lists for a run, and that do not answer.

Each peer keeps a record of its role and its ticket in the DHT. The record has the same form at
every wire version, so that a peer which cannot talk to the run still knows that it exists.
"""

import asyncio
import contextlib
import re
from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import NamedTuple, NoReturn
from urllib.parse import unquote

from peergrad.averaging import AsyncAverager
from peergrad.dht import AsyncDHT
from peergrad.optim._progress._tracker import Tracker, name_of_run
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError, NetworkError, PeerError

# A record only describes a peer that the averager lists, so it must outlive that listing.
RECORD_SECONDS = 300.0
RENEW_SECONDS = 60.0
MAX_TICKET = 2**62


class Role(StrEnum):
    HOLDER = "holder"
    NEWCOMER = "newcomer"
    """It holds no state yet, and may begin the run."""
    WATCHER = "watcher"
    """It holds no state, and will not begin the run."""


class _Record(NamedTuple):
    role: str
    ticket: int


# A listed peer with no record may hold the run.
_UNKNOWN = _Record(Role.HOLDER, 0)


class Listing:
    def __init__(
        self, dht: AsyncDHT, run_id: str, averager: AsyncAverager, tracker: Tracker, role: Role
    ) -> None:
        self._dht, self._node = dht, dht.node
        self._run_id = run_id
        self._key = ("peergrad/run", run_id)
        self._averager = averager
        self._tracker = tracker
        self._ours = _Record(role, 0)
        self._has_changed = asyncio.Event()
        self._records: dict[PeerId, _Record] = {}
        self._versions: dict[PeerId, dict[str, int]] = {}
        """Of the run's protocols, for each silent peer that could be asked."""

    async def take_ticket(self) -> int:
        """Returns our place in the order of arrival. The lowest ticket came first.

        It is higher than those in the DHT, whatever the clocks say. The time only orders peers that
        could not have seen each other.
        """
        microseconds = int(self._node.runtime.wall_clock() * 1e6)
        await self._read_records()
        ticket = max([microseconds, 0, *(each.ticket + 1 for each in self._records.values())])
        self._ours = self._ours._replace(ticket=ticket)
        return ticket

    def set_role(self, role: Role) -> None:
        if role != self._ours.role:
            self._ours = self._ours._replace(role=role)
            self._has_changed.set()

    async def keep_recorded(self) -> NoReturn:
        while True:
            self._has_changed.clear()
            value, subkey = [str(self._ours.role), self._ours.ticket], bytes(self._node.peer_id)
            with contextlib.suppress(NetworkError, PeerError):  # The next renewal tries again.
                await self._dht.store(
                    self._key, value, subkey=subkey, ttl=RECORD_SECONDS, owned=True
                )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_changed.wait(), RENEW_SECONDS)

    def silent_peers(self) -> list[PeerId]:
        """The listed peers that do not answer, and that may hold the run or begin it before us."""

        def may_precede_us(peer: PeerId) -> bool:
            role, ticket = self._records.get(peer, _UNKNOWN)
            if role == Role.NEWCOMER and self._ours.role == Role.NEWCOMER:
                return (ticket, peer) < (self._ours.ticket, self._node.peer_id)
            return role != Role.WATCHER

        # A peer that serves none of the run's protocols has left it.
        return [p for p in self._unheard() if may_precede_us(p) and self._versions.get(p) != {}]

    async def inquire(self) -> None:
        """Reads the records of the peers that do not answer, and asks each what it speaks."""
        if unheard := self._unheard():
            with contextlib.suppress(NetworkError, PeerError):
                await self._read_records()
            await asyncio.gather(*map(self._identify, unheard))

    def other_versions(self) -> dict[PeerId, MismatchError]:
        """For each of the silent peers that speaks another wire version, who must upgrade."""
        ours, errors = self._versions_in(self._node.protocols), {}
        for peer in self.silent_peers():
            for protocol, theirs in self._versions.get(peer, {}).items():
                if (our_version := ours.get(protocol, theirs)) != theirs:
                    outdated = "this peer" if our_version < theirs else "the run's other peers"
                    errors[peer] = MismatchError(
                        f"the run {self._run_id!r} is at another wire version: {peer} speaks "
                        f"version {theirs} of the {protocol} protocol, and this peer version "
                        f"{our_version}; upgrade peergrad on {outdated}"
                    )
        return errors

    def _unheard(self) -> Collection[PeerId]:
        return sorted(self._averager.listed_peers - self._tracker.progress.reports.keys())

    async def _read_records(self) -> None:
        records = {}
        for subkey, record in (await self._dht.get_subkeys(self._key)).items():
            match record.owner, record.value:
                case PeerId() as peer, [str(role), int(ticket), *_] if (
                    subkey == bytes(peer) and 0 <= ticket < MAX_TICKET
                ):
                    records[peer] = _Record(role, ticket)
        self._records = records

    async def _identify(self, peer: PeerId) -> None:
        try:
            self._versions[peer] = self._versions_in((await self._node.identify(peer)).protocols)
        except (NetworkError, PeerError):
            self._versions.pop(peer, None)
        self._tracker.wake()

    def _versions_in(self, protocols: Iterable[str]) -> dict[str, int]:
        names = self._run_id, name_of_run(self._run_id)
        matches = (re.fullmatch("/peergrad/([a-z]+)/([0-9]{1,9})/(.+)", p) for p in protocols)
        return {m[1]: int(m[2]) for m in matches if m and unquote(m[3]) in names}
