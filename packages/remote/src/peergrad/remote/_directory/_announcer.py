"""Keeps one server's records in the DHT."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NoReturn

from peergrad.dht import AsyncDHT, InvalidRecordError, Key
from peergrad.remote._directory import _records as records
from peergrad.remote._protocol._exchange import ServerId
from peergrad.utils import NetworkError, PeerError, PeergradError, wait_at_most

logger = logging.getLogger("peergrad.remote")

# A record outlasts a renewal that fails.
TTL_SECONDS, RENEW_SECONDS = 90.0, 30.0
WITHDRAW_SECONDS = 5.0
WITHDRAWALS_AT_ONCE = 64


class Announcer:
    """`weights` gives each module's digest by its name, and `load` the server's load."""

    def __init__(
        self,
        dht: AsyncDHT,
        server: ServerId,
        weights: Callable[[], Mapping[str, bytes]],
        load: Callable[[], float],
    ) -> None:
        self._dht, self._subkey = dht, records.subkey_of(server)
        self._weights, self._load = weights, load
        self._keys: list[Key] = []
        self._is_outdated = asyncio.Event()

    async def announce(self) -> None:
        self._keys = list(values := self._values())
        await self._dht.store_many(values, ttl=TTL_SECONDS, subkey=self._subkey, owned=True)

    async def keep_announcing(self) -> NoReturn:
        has_failed = False
        while True:
            await wait_at_most(RENEW_SECONDS, self._is_outdated.wait())
            self._is_outdated.clear()
            try:
                await self.announce()
            except (NetworkError, PeerError, InvalidRecordError) as error:
                if not has_failed:
                    logger.warning("the server cannot announce its modules just now: %s", error)
                has_failed = True
            else:
                has_failed = False

    async def follow_addresses(self) -> None:
        async with contextlib.aclosing(self._dht.node.watch_addresses()) as changes:
            await anext(changes)
            async for _ in changes:
                self._is_outdated.set()

    async def withdraw(self) -> None:
        """What it cannot withdraw in time expires by itself."""

        async def withdraw_one(key: Key) -> None:
            async with turns:
                with contextlib.suppress(PeergradError):
                    await self._dht.withdraw(key, subkey=self._subkey)

        turns = asyncio.Semaphore(WITHDRAWALS_AT_ONCE)
        await wait_at_most(WITHDRAW_SECONDS, asyncio.gather(*map(withdraw_one, self._keys)))

    def _values(self) -> dict[Key, object]:
        weights, load, addresses = self._weights(), self._load(), self._dht.addresses
        values: dict[Key, object] = {records.ROSTER: list(weights)[: records.MAX_ROSTER_NAMES]}
        children = defaultdict[str, set[int]](set)
        for name, digest in weights.items():
            values[records.name_key(name)] = records.Listing.of(addresses, digest, load).encode()
            for prefix, number in records.prefixes_of(name):
                children[prefix].add(number)
        return values | {
            records.prefix_key(prefix): sorted(each) for prefix, each in children.items()
        }
