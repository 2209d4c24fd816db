"""This is one peer. Its arguments are the first peer's address and the number of values."""

import asyncio
import json
import sys
import threading
import time
from unittest import mock

import psutil
import torch
import xxhash

from peergrad.averaging import Averager
from peergrad.averaging._allreduce._all_reduce import AllReduce
from peergrad.dht import DHT
from tools.worker import say, wait_for_command

BEGIN_SECONDS = 1.0
MID_TRANSFER_SECONDS = 0.02


class Peer:
    """Averages one tensor, abandons rounds and measures itself, as the parent commands."""

    def __init__(self, address: str, values: int) -> None:
        self._dht = DHT(address)
        if not address:
            say(address=str(self._dht.addresses[0]))
        self._averager = Averager(self._dht, "faults")
        self._tensor = torch.rand(values)
        say(id=bytes(self._dht.peer_id).hex())

    def average(self, rounds: int = 1, busy_seconds: float = 0) -> None:
        for _ in range(rounds):
            busy_until = time.thread_time() + busy_seconds
            while time.thread_time() < busy_until:
                self._tensor.uniform_()
            result = self._averager.average([self._tensor])
            digest = xxhash.xxh3_64_hexdigest(self._tensor.numpy().data)
            say(round={"id": result.id, "digest": digest, "members": len(result.weights)})

    def abandon(self) -> None:
        began, run = threading.Event(), AllReduce.run

        def note_and_run(all_reduce: AllReduce) -> object:
            began.set()
            return run(all_reduce)

        with mock.patch.object(AllReduce, "run", note_and_run):
            future = self._averager.submit([self._tensor])
            began.wait(BEGIN_SECONDS)  # Another peer may abandon the round before we begin.
        time.sleep(MID_TRANSFER_SECONDS)
        say(abandoned=future.cancel())

    def measure(self) -> None:
        process = psutil.Process()
        usage = {
            "MB of memory": process.memory_info().rss // 10**6,
            "tasks": self._dht.node.run(_count_tasks()),
            "descriptors": process.num_fds(),
        }
        say(usage=usage)


async def _count_tasks() -> int:
    return len(asyncio.all_tasks())


def main() -> None:
    peer = Peer(sys.argv[1], int(sys.argv[2]))
    while True:
        command, arguments = json.loads(wait_for_command())
        getattr(peer, command)(**arguments)


if __name__ == "__main__":
    main()
