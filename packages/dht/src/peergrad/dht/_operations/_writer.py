"""Writes records: a lookup finds the replicas and the version to beat, and then they get it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from peergrad.dht._errors import InvalidRecordError, StorageFullError
from peergrad.dht._limits import DHTLimits
from peergrad.dht._operations._cache import ReadCache
from peergrad.dht._operations._overlay import LookupResult, Overlay
from peergrad.dht._records._entry import Entry, Slot, version_at
from peergrad.dht._records._keys import describe
from peergrad.dht._records._validation import Validators
from peergrad.dht._requests._batching import in_batches, together
from peergrad.dht._wire_pb2 import Query, Receipt
from peergrad.p2p import AsyncNode, UnreachableError
from peergrad.utils import ExpiringStore, NetworkError, PeerError, PeergradError, ThreadOwner

logger = logging.getLogger("peergrad.dht")


@dataclass(frozen=True, kw_only=True)
class Change:
    """Describes a store or, with no value, a withdrawal."""

    key: bytes
    subkey: bytes
    value: bytes = b""
    ttl: float = 0.0
    owned: bool = False

    def __str__(self) -> str:
        return f"{'store' if self.value else 'withdraw'} {describe(self.key, self.subkey)}"


class RecordWriter:
    """Gives each write its version, and turns the replicas' receipts into one outcome."""

    def __init__(
        self,
        node: AsyncNode,
        overlay: Overlay,
        validators: Validators,
        cache: ReadCache,
        limits: DHTLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._identity = node.identity
        self._runtime = node.runtime
        self._overlay = overlay
        self._validators = validators
        self._cache = cache
        # A lookup misses those that are still on their way, or whose replicas are cut off.
        self._own_writes: ExpiringStore[tuple[bytes, Slot], Entry] = ExpiringStore(
            max_size=limits.max_remembered_writes, clock=node.runtime.clock
        )

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Tells for each whether it won. If replicas refuse some, it raises after trying all."""
        assert self._owner.is_current()
        for change in changes:
            owner = self._identity.peer_id if change.owned else None
            objection = self._validators.objection(change.key, change.subkey, change.value, owner)
            if objection is not None:
                raise InvalidRecordError(f"cannot {change}: {objection}")
        results: list[bool | PeergradError] = []
        for batch in in_batches(changes):
            # All the lookups end first, so that the writes set out together and share requests.
            found = await together(
                [self._overlay.find(c.key, Query.VERSIONS, c.subkey) for c in batch]
            )
            results += await together(list(map(self._attempt, batch, found)))
        if errors := [result for result in results if isinstance(result, PeergradError)]:
            if len(changes) > 1:
                errors[0].add_note(f"{len(errors)} of {len(changes)} failed; the others were sent")
            raise errors[0]
        return [result is True for result in results]

    async def _attempt(self, change: Change, found: LookupResult) -> bool | PeergradError:
        try:
            return await self._apply(change, found)
        except (NetworkError, PeerError, InvalidRecordError) as error:
            return error
        finally:
            self._cache.written(change.key)

    async def _apply(self, change: Change, found: LookupResult) -> bool:
        now = self._runtime.clock()
        if not change.value:
            ours = self._replaced(replace(change, owned=True), found)
            change = replace(change, owned=ours is not None and ours.expires_at > now)
        if not change.owned and any(
            entry.owner
            and entry.is_live(now)
            and self._validators.objection_to(change.key, entry) is None
            for entry in found.entries.values()
        ):
            return False  # No reader would see it.
        won = await self._send(change, found)
        hidden = found.entries.get((change.subkey, None))
        if won and change.owned and hidden and hidden.expires_at > now:
            # It must not reappear when ours ends.
            await self._send(Change(key=change.key, subkey=change.subkey), found)
        return won

    async def _send(self, change: Change, found: LookupResult) -> bool:
        receipts = await self._overlay.store(change.key, self._entry(change, found), found.replicas)
        reasons = {receipt.outcome: receipt.reason for receipt in receipts}
        if Receipt.SUPERSEDED in reasons:
            return False
        if Receipt.STORED in reasons:
            if Receipt.INVALID in reasons:
                logger.warning("some replicas would not %s: %r", change, reasons[Receipt.INVALID])
            return True
        if Receipt.INVALID in reasons:
            raise InvalidRecordError(
                f"the replicas would not {change}: {reasons[Receipt.INVALID]:.500}"
            )
        if Receipt.FULL in reasons:
            raise StorageFullError(f"cannot {change}: {reasons[Receipt.FULL]:.500}")
        raise UnreachableError(f"cannot {change}: its replicas stopped answering")

    def _entry(self, change: Change, found: LookupResult) -> Entry:
        """Its version is above all that we know of, whatever our clock shows.

        It is also at least our date. That puts it above the writes that we cannot see: those across
        a partition, and our own from before a restart, which a peer might replay.
        """
        now, replaced = self._runtime.clock(), self._replaced(change, found)
        entry = Entry(
            subkey=change.subkey,
            version=max(
                version_at(self._runtime.wall_clock()), replaced.version + 1 if replaced else 1
            ),
            writer=bytes(self._identity.peer_id),
            value=change.value,
            expires_at=now + change.ttl,
            guarded_until=max(now + change.ttl, replaced.guarded_until if replaced else now),
        )
        assert replaced is None or entry.order > replaced.order
        if change.owned:
            entry = entry.signed_by(self._identity, change.key, change.ttl)
        ttl = max(entry.guarded_until - now, self._limits.min_remembered_write_seconds)
        self._own_writes.set((change.key, entry.slot), replace(entry, value=b""), ttl=ttl)
        return entry

    def _replaced(self, change: Change, found: LookupResult) -> Entry | None:
        slot = change.subkey, self._identity.peer_id if change.owned else None
        seen, ours = found.entries.get(slot), self._own_writes.get((change.key, slot))
        return seen.merge(ours) if seen else ours
