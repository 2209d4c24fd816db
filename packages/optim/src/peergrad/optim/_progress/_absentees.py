"""Finds out about the peers that the DHT lists for a run, and that send no status.

Each peer keeps a record of its role and its ticket in the DHT. The record has the same form at
every wire version, so that a peer which cannot talk to the run still knows that it exists.
"""

import asyncio
import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, NoReturn
from urllib.parse import unquote

from peergrad.dht import AsyncDHT, InvalidRecordError
from peergrad.optim._progress._membership import ATTRIBUTE, RunMembership, name_of_run
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError, NetworkError, PeerError, wait_at_most

# These belong to the record's form. It must outlive the membership's listing of its peer.
RECORD_SECONDS = 300.0
RENEW_SECONDS = 60.0
MAX_TICKET = 2**62


class Role(StrEnum):
    """It says what a peer may mean for the beginning of a run."""

    HOLDER = "holder"
    NEWCOMER = "newcomer"
    """It holds no state yet, and may begin the run."""
    WATCHER = "watcher"
    """It holds no state, and will not begin the run."""


class _RoleRecord(NamedTuple):
    """A peer keeps this in the DHT."""

    role: str
    ticket: int


# A listed peer with no record may hold the run.
_UNKNOWN = _RoleRecord(Role.HOLDER, 0)


@dataclass(frozen=True, kw_only=True)
class Absences:
    """It says what we know, as of one moment, of the peers that we cannot hear."""

    silent: Sequence[PeerId] = ()
    """These may hold the run, or begin it before us."""
    at_other_versions: Mapping[PeerId, MismatchError] = field(default_factory=dict)
    """These are among the silent, and each error says who must upgrade."""
    is_cut_off: bool = False
    """We were given peers to start from, and have a connection to none."""


class Absentees:
    """It keeps our own record in the DHT, and reads those of the peers that send no status."""

    def __init__(self, dht: AsyncDHT, run_id: str, membership: RunMembership, role: Role) -> None:
        self._dht, self._node = dht, dht.node
        self._run_id = run_id
        self._key = ("peergrad/run", run_id)
        self._membership = membership
        self._ours = _RoleRecord(role, 0)
        self._has_changed = asyncio.Event()
        self._records: dict[PeerId, _RoleRecord] = {}
        self._versions: dict[PeerId, dict[str, int]] = {}
        """Each peer that could be asked has the versions of the run's protocols that it serves."""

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
            # Any replica can refuse a record. The next renewal tries again.
            with contextlib.suppress(NetworkError, PeerError, InvalidRecordError):
                await self._dht.store(
                    self._key, value, subkey=subkey, ttl=RECORD_SECONDS, owned=True
                )
            await wait_at_most(RENEW_SECONDS, self._has_changed.wait())

    async def inquire(self) -> None:
        """Reads the records of the peers that send no status, and asks each what it speaks."""
        if unheard := self._membership.unheard:
            with contextlib.suppress(NetworkError, PeerError):
                await self._read_records()
            await asyncio.gather(*map(self.identify, unheard))
        self._membership.changes.notify()

    async def identify(self, peer: PeerId) -> MismatchError | None:
        """Asks what `peer` speaks, and returns who must upgrade if that is another version."""
        try:
            protocols = (await self._node.identify(peer)).protocols
        except (NetworkError, PeerError):
            self._versions.pop(peer, None)
        else:
            attributes = self._membership.service.table.linked.get(peer, ())
            self._versions[peer] = self._versions_in(protocols, attributes)
        self._membership.changes.notify()
        return self._mismatch_with(peer)

    def survey(self) -> Absences:
        # A peer that serves none of the run's protocols has left it.
        unheard = (peer for peer in self._membership.unheard if self._versions.get(peer) != {})
        silent = list(filter(self._may_precede_us, unheard))
        return Absences(
            silent=silent,
            at_other_versions={
                peer: error for peer in silent if (error := self._mismatch_with(peer))
            },
            is_cut_off=bool(self._node.initial_peers) and not self._node.peers,
        )

    def _may_precede_us(self, peer: PeerId) -> bool:
        role, ticket = self._records.get(peer, _UNKNOWN)
        if role == Role.NEWCOMER and self._ours.role == Role.NEWCOMER:
            return (ticket, peer) < (self._ours.ticket, self._node.peer_id)
        return role != Role.WATCHER

    def _mismatch_with(self, peer: PeerId) -> MismatchError | None:
        ours = self._versions_in(self._node.protocols, [ATTRIBUTE])
        for protocol, theirs in sorted(self._versions.get(peer, {}).items()):
            if (our_version := ours.get(protocol, theirs)) != theirs:
                outdated = "this peer" if our_version < theirs else "the run's other peers"
                return MismatchError(
                    f"the run {self._run_id!r} is at another wire version: {peer} speaks "
                    f"version {theirs} of the {protocol} protocol, and this peer version "
                    f"{our_version}; upgrade peergrad on {outdated}"
                )
        return None

    async def _read_records(self) -> None:
        records = {}
        for subkey, record in (await self._dht.get_subkeys(self._key)).items():
            match record.owner, record.value:
                case PeerId() as peer, [str(role), int(ticket), *_] if (
                    subkey == bytes(peer) and 0 <= ticket < MAX_TICKET
                ):
                    records[peer] = _RoleRecord(role, ticket)
        self._records = records

    def _versions_in(self, protocols: Iterable[str], attributes: Iterable[str]) -> dict[str, int]:
        names, versioned = (self._run_id, name_of_run(self._run_id)), "([a-z]+)/([0-9]{1,9})"
        served = (re.fullmatch(f"/peergrad/{versioned}/(.+)", each) for each in protocols)
        matches = [each for each in served if each and unquote(each[3]) in names]
        matches += filter(None, (re.fullmatch(versioned, each) for each in sorted(attributes)))
        return {each[1]: int(each[2]) for each in matches}
