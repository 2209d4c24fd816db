"""Conditions of Windows and macOS that can be had on Linux."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous
from peergrad.p2p import AsyncNode, UnreachableError
from peergrad.utils import Runtime, describe_os_error

WINDOWS_TICK_SECONDS = 1 / 64
FEW_DESCRIPTORS = """
import asyncio, resource, socket, sys
from peergrad.p2p import AsyncNode

async def main():
    async with AsyncNode() as seed:
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], seed.addresses[0], flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        files = [open(sys.executable, "rb") for _ in range(16)]

resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(sys.argv[1])))
asyncio.run(main())
"""


async def test_a_listener_outlasts_an_accept_that_fails(monkeypatch):
    loop = asyncio.get_running_loop()
    monkeypatch.setattr("peergrad.p2p._transport._network.BaseProactorEventLoop", type(loop))
    accept, failures = loop.sock_accept, [ConnectionResetError("the caller has died")]

    async def failing_once(listener):
        if failures:
            raise failures.pop()
        return await accept(listener)

    monkeypatch.setattr(loop, "sock_accept", failing_once)
    async with AsyncNode() as seed, AsyncNode(seed.addresses) as caller:
        assert (await caller.ping(seed.peer_id) > 0, failures) == (True, [])
    async with AsyncNode(listen=()) as late:
        with pytest.raises(UnreachableError, match="connection refused"):
            await late.connect(seed.addresses)


@pytest.mark.large
def test_peers_train_and_measure_with_a_coarse_clock():
    runtime = Runtime(clock=lambda: time.monotonic() // WINDOWS_TICK_SECONDS * WINDOWS_TICK_SECONDS)

    def train(dht):
        weights = torch.zeros(300_000, requires_grad=True)
        inner, strategy = torch.optim.SGD([weights], lr=0.1), Synchronous(target_batch_size=4)
        options = {"run_id": "run", "batch_size": 1, "min_peers": 2, "total_steps": 20}
        with Optimizer(inner, dht, strategy=strategy, **options) as opt:
            while not opt.finished:
                weights.grad = torch.randn_like(weights)
                opt.step()
                assert opt.status().samples_per_second < float("inf")
        return weights

    with DHT(runtime=runtime) as one, DHT(one.addresses, runtime=runtime) as other:
        with ThreadPoolExecutor(2) as threads:
            assert torch.equal(*threads.map(train, [one, other]))
        assert other.node.run(other.node.core.measure_bandwidth(one.peer_id)).up > 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
@pytest.mark.parametrize(("hard", "expected"), [(256, 256), (1024, 1024)])
@pytest.mark.large
async def test_a_seed_that_starts_with_256_descriptors_serves_300_peers(hard, expected):
    command = [sys.executable, "-c", FEW_DESCRIPTORS, str(hard)]
    seed = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    limit, address = (await seed.stdout.readline()).decode().split()
    crowd = [await AsyncNode(address, listen=()).start() for _ in range(300)]
    await seed.communicate(b"\n")
    await asyncio.gather(*(each.close() for each in crowd))
    assert (int(limit), seed.returncode) == (expected, 0)


def test_an_error_of_winsock_keeps_its_words():
    assert describe_os_error(OSError(10048, "the address is in use")) == "the address is in use"
