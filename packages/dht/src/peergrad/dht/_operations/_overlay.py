"""Finds what users' calls need of other nodes: entries, replicas and peers' addresses."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import Entry, Slot
from peergrad.dht._records._keys import position_of
from peergrad.dht._records._validation import Validators
from peergrad.dht._requests._network_lookup import NetworkLookup, OnAnswer
from peergrad.dht._requests._requester import QueryResult, Requester, Write, query_for
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import BUCKET_SIZE, Contact, placement_of
from peergrad.dht._serving._service import DHTService, is_wanted
from peergrad.dht._wire_pb2 import Query, Receipt
from peergrad.p2p import Address, PeerId, UnreachableError
from peergrad.utils import ProtocolError

logger = logging.getLogger("peergrad.dht")

# With few replicas, a search still needs some breadth to get past a dead end.
MIN_WIDTH = 4
FIRST_ANSWER_WIDTH = 2
# A signature takes about 0.1 ms, and heartbeats must not wait for thousands.
CHECKS_PER_TURN = 100
_REFUSALS = Receipt.FULL, Receipt.INVALID


@dataclass
class LookupResult:
    """Holds what the lookup of one key found."""

    replicas: list[Contact] = field(default_factory=list)
    """These are the nearest nodes that answered. This one may be among them."""
    entries: dict[Slot, Entry] = field(default_factory=dict)
    """These passed the checks, and are merged over all who were asked."""


class Overlay:
    """Treats the nodes nearest to a key, this one among them, as one place to read and store."""

    def __init__(
        self,
        neighbours: Neighbours,
        requester: Requester,
        service: DHTService,
        validators: Validators,
        limits: DHTLimits,
    ) -> None:
        self._limits = limits
        self._neighbours = neighbours
        self._requester = requester
        self._service = service
        self._validators = validators

    async def find(
        self,
        key: bytes,
        want: Query.Want,
        subkey: bytes,
        *,
        is_enough: Callable[[Iterable[Entry]], bool] | None = None,
    ) -> LookupResult:
        """Asks all of a key's replicas, or stops as soon as what it has found `is_enough`."""
        query, found = query_for(position_of(key), want, subkey), LookupResult()
        verdicts: dict[object, bool] = {}

        async def take(entries: list[Entry]) -> bool:
            for entry in entries:
                content = entry.subkey, entry.version, entry.value, entry.ownership
                if content not in verdicts:
                    verdicts[content] = self._accepts(key, query, entry)
                    if len(verdicts) % CHECKS_PER_TURN == 0:
                        await asyncio.sleep(0)
                if verdicts[content]:
                    found.entries[entry.slot] = entry.merge(found.entries.get(entry.slot))
            return is_enough is not None and is_enough(found.entries.values())

        if is_enough is not None:
            # A copy that is left over from when we were a replica gets no updates.
            is_ours = self._neighbours.us in self._neighbours.replicas_of(position_of(key))
            if is_ours and await take(self._service.select(query)):
                return found
            search = self._new_lookup(query, FIRST_ANSWER_WIDTH)
            await search.run(lambda answer: take(answer.entries))
            if is_enough(found.entries.values()):
                return found
        await take(self._service.select(query))
        replicas = self._neighbours.replicas
        nearest = await self._search(query, max(replicas, MIN_WIDTH), lambda a: take(a.entries))
        found.replicas = nearest[:replicas]
        return found

    async def store(self, key: bytes, entry: Entry, replicas: list[Contact]) -> list[Receipt]:
        """Returns the receipts of those that answered. The next nearest stand in for the rest."""
        us = self._neighbours.us
        receipts: dict[Contact, Receipt | None] = {}
        for is_last_try in False, True:
            write = Write(key, entry, placement_of(replicas))
            others = [each for each in replicas if each != us and each not in receipts]
            answers = await asyncio.gather(*(self._requester.store(each, write) for each in others))
            receipts |= zip(others, answers, strict=True)
            if is_last_try or all(answer is not None for answer in answers):
                break
            replicas = await self.nearest(key, self._neighbours.replicas)
        received = [receipt for receipt in receipts.values() if receipt is not None]
        # Our own copy comes last, so that a write which the others refuse changes nothing.
        is_refused = received and all(each.outcome in _REFUSALS for each in received)
        if us in replicas and not is_refused:
            received.append(self._service.put(key, entry, us.peer_id, write.placement))
        return received

    async def nearest(self, key: bytes, count: int) -> list[Contact]:
        query = query_for(position_of(key), Query.CONTACTS)
        return (await self._search(query, max(count, MIN_WIDTH), None))[:count]

    async def find_peer(self, peer_id: PeerId) -> tuple[Address, ...]:
        """Asks the peer's neighbours, since it tells them where it is whenever it starts."""
        position = position_of(bytes(peer_id))
        contacts = [self._neighbours.table.get(position)]

        async def take(answer: QueryResult) -> bool:
            contacts.extend(each for each in answer.nearest if each.position == position)
            return False

        query = query_for(position, Query.CONTACTS)
        search = self._new_lookup(query, MIN_WIDTH)
        search.leave_out(peer_id)
        await search.run(take)
        distinct = dict.fromkeys(filter(None, reversed(contacts)))  # The nearest came last.
        return tuple(dict.fromkeys(address for each in distinct for address in each.addresses()))

    def _new_lookup(self, query: Query, width: int) -> NetworkLookup:
        return NetworkLookup(self._neighbours, self._requester, query, width, self._limits)

    async def _search(self, query: Query, width: int, on_answer: OnAnswer | None) -> list[Contact]:
        neighbours, backoffs = self._neighbours, self._neighbours.backoffs
        search = self._new_lookup(query, width)
        if neighbours.is_server:
            search.count_us()
        if not neighbours.is_alone:
            nearest = await search.run(on_answer)
        elif not neighbours.is_server or backoffs.refusal():
            # With nothing else to try, backing off would only prolong the outage.
            lost = backoffs.lost_members()[:BUCKET_SIZE]
            nearest = await search.run(on_answer, via=[each.contact for each in lost])
        else:
            # We may be the last node, which answers for itself, or the network may just be back.
            lost = backoffs.lost_members(within=self._limits.recent_loss_seconds)[:BUCKET_SIZE]
            nearest = await search.run(
                on_answer, via=[each.contact for each in lost], is_patient=False
            )
        if neighbours.is_alone and (refusal := backoffs.refusal()):
            raise refusal
        if not nearest:
            raise UnreachableError(
                "no peer that holds records answers, and this one holds none since it cannot be "
                "dialled; check the network, or join again through a live peer"
            )
        return nearest

    def _accepts(self, key: bytes, query: Query, entry: Entry) -> bool:
        try:
            self._service.verify(key, entry)
        except ProtocolError as error:
            logger.info("ignoring a record: %s", error)
            return False
        if not is_wanted(query, entry):
            return False
        # A write must outrank even the versions that readers here would not accept.
        return query.want == Query.VERSIONS or self._validators.objection_to(key, entry) is None
