"""This is one node of `speed.py`. It imports only the system that it is asked to run."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from tools.worker import say, wait_for_command

TTL_SECONDS = 600
IN_FLIGHT = 32


@dataclass(frozen=True)
class Table:
    """Gives the timed work one interface to either system's DHT."""

    address: str
    store: Callable[[str, bytes], bool]
    get: Callable[[str], Any]
    """A complete read, which asks all the replicas."""
    begin_get: Callable[[str], Future[Any]]
    get_first: Callable[[str], Any]


def start_peergrad(address: str) -> Table:
    from peergrad.dht import DHT

    dht = DHT(address)
    return Table(
        address=str(dht.addresses[0]),
        store=lambda key, value: dht.store(key, value, ttl=TTL_SECONDS),
        get=dht.get,
        begin_get=lambda key: dht.node.submit(dht.core.get(key)),
        get_first=lambda key: dht.get(key, first_answer=True),
    )


def start_hivemind(address: str) -> Table:
    import hivemind

    from benchmarks.harness.hivemind_dht import address_of, start_hivemind_dht

    dht = start_hivemind_dht(address)
    return Table(
        address=address_of(dht),
        store=lambda key, value: dht.store(key, value, hivemind.utils.get_dht_time() + TTL_SECONDS),
        get=lambda key: dht.get(key, latest=True),
        begin_get=lambda key: dht.get(key, latest=True, return_future=True),
        get_first=dht.get,
    )


def value_of(key: str) -> bytes:
    return key.encode().ljust(64)


def is_right(key: str, record: Any) -> bool:
    return record is not None and record.value == value_of(key)


def time_each(keys: list[str], succeeds: Callable[[str], bool]) -> tuple[float, int]:
    """The median time of a call, and how many went wrong."""
    times, wrong = [], 0
    for key in keys:
        started_at = time.perf_counter()
        wrong += not succeeds(key)
        times.append(time.perf_counter() - started_at)
    return statistics.median(times), wrong


def time_concurrent_gets(table: Table, keys: list[str]) -> tuple[float, int]:
    """The whole time over the number of keys, and how many went wrong."""
    started_at = time.perf_counter()
    futures: list[Future[Any]] = []
    for key in keys:
        if len(futures) >= IN_FLIGHT:
            futures[-IN_FLIGHT].result()
        futures.append(table.begin_get(key))
    wrong = sum(not is_right(key, each.result()) for key, each in zip(keys, futures, strict=True))
    return (time.perf_counter() - started_at) / len(keys), wrong


def main() -> None:
    table = {"peergrad": start_peergrad, "hivemind": start_hivemind}[sys.argv[1]](sys.argv[2])
    say(address=table.address)
    works: dict[str, Callable[[list[str]], tuple[float, int]]] = {
        "store": lambda keys: time_each(keys, lambda key: table.store(key, value_of(key))),
        "get": lambda keys: time_each(keys, lambda key: is_right(key, table.get(key))),
        "first": lambda keys: time_each(keys, lambda key: is_right(key, table.get_first(key))),
        "concurrent": lambda keys: time_concurrent_gets(table, keys),
    }
    while True:
        work, keys = json.loads(wait_for_command())
        say(result=works[work](keys))


if __name__ == "__main__":
    main()
