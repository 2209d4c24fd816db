"""One peer of a timed round. It imports only the system that it is asked to run."""

import asyncio
import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness.hivemind_dht import address_of, start_hivemind_dht
from benchmarks.rounds.values import Values
from tools.worker import say, wait_for_command

TICK_SECONDS = 0.005
HIVEMIND_SECONDS = 120
CIPHER_BYTES = 2**18


@dataclass(frozen=True, kw_only=True)
class Job:
    """The first fields are those of `round.Work`."""

    peers: int
    shapes: list[list[int]]
    codec: str
    chunk_bytes: int | None
    is_training: bool
    watches_loop: bool
    on_device: bool
    repeats: int
    rank: int
    address: str
    """The first peer's. That one has none, and says its own."""
    ip: str = "127.0.0.1"
    interface: str = "lo"
    secret: str | None = None


class LoopWatch:
    """Measures how late a timer has been on the loop that also sends the heartbeats."""

    worst = 0.0

    async def run(self) -> None:
        while True:
            due_at = time.perf_counter() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.worst = max(self.worst, time.perf_counter() - due_at)


loop_watch = LoopWatch()


def start_peergrad(job: Job, tensors: list[torch.Tensor]) -> Callable[[], object]:
    from peergrad.averaging import Averager
    from peergrad.averaging._allreduce._limits import AllReduceLimits, ChunkSizes
    from peergrad.averaging._averager._limits import AveragerLimits
    from peergrad.dht import DHT

    size = job.chunk_bytes
    sizes = ChunkSizes(min_bytes=size, max_bytes=size) if size else ChunkSizes()
    limits = AveragerLimits(all_reduce=AllReduceLimits(chunk_sizes=sizes))
    dht = DHT(job.address, listen=f"{job.ip}:0", secret=job.secret)
    if job.rank == 0:
        say(address=str(dht.addresses[0]))
    if job.watches_loop:
        dht.node.submit(loop_watch.run())
    averager = Averager(dht, "benchmark", min_peers=job.peers, codec=job.codec, limits=limits)
    averager.average([torch.ones(1000)])  # Or loading torch's code would count as memory.
    return lambda: averager.average(tensors)


def start_hivemind(job: Job, tensors: list[torch.Tensor]) -> Callable[[], object]:
    import hivemind
    from hivemind.compression import Float16Compression, NoCompression

    codecs = {"none": NoCompression, "fp16": Float16Compression}
    dht = start_hivemind_dht(job.address, job.ip)
    if job.rank == 0:
        say(address=address_of(dht))
    # With a target size, it starts as soon as the group is full. It averages in place.
    averager = hivemind.DecentralizedAverager(
        tensors,
        dht,
        prefix="benchmark",
        target_group_size=job.peers,
        min_group_size=job.peers,
        compression=codecs[job.codec](),
        start=True,
    )

    def average() -> None:
        # Now and then one peer's round fails alone, and it would look for a new group for ever.
        # The check of its values counts that round as wrong.
        with contextlib.suppress(Exception):
            averager.step(timeout=HIVEMIND_SECONDS)

    return average


def start_gloo(job: Job, tensors: list[torch.Tensor]) -> Callable[[], object]:
    address = job.address
    if job.rank == 0:
        with socket.create_server((job.ip, 0)) as probe:
            address = f"tcp://{job.ip}:{probe.getsockname()[1]}"
        say(address=address)
    os.environ["GLOO_SOCKET_IFNAME"] = job.interface
    torch.distributed.init_process_group("gloo", address, rank=job.rank, world_size=job.peers)

    def average() -> None:
        for tensor in tensors:
            torch.distributed.all_reduce(tensor)
            tensor.div_(job.peers)

    return average


def start_cipher(job: Job, tensors: list[torch.Tensor]) -> Callable[[], object]:
    """It works within the cache, so this is the least that AES-GCM can take."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    if job.rank == 0:
        say(address="none")
    size = 2 * (job.peers - 1) * sum(each.nbytes for each in tensors) // job.peers
    cipher, nonce = AESGCM(bytes(32)), bytes(12)
    plain, sealed = bytearray(CIPHER_BYTES), bytearray(CIPHER_BYTES + 16)

    def seal_and_open() -> None:
        for _ in range(size // CIPHER_BYTES):
            cipher.encrypt_into(nonce, plain, None, sealed)
            cipher.decrypt_into(nonce, sealed, None, plain)

    return seal_and_open


def train_for_ever() -> None:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    optimizer, batch = torch.optim.AdamW(layer.parameters()), torch.randn(16, 64, 128)
    while True:
        layer(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def peak_resident_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def main() -> None:
    start = {
        "peergrad": start_peergrad,
        "hivemind": start_hivemind,
        "gloo": start_gloo,
        "cipher": start_cipher,
    }
    job = Job(**json.loads(sys.argv[2]))
    device = torch.device("cpu")
    if job.on_device:
        from tools.devices import choose_device

        device = choose_device()
    values = Values(job.shapes, job.rank, job.peers, device)
    values.hold_the_mean(job.codec)  # For its own memory, which must come before the baseline.
    average = start[sys.argv[1]](job, values.tensors)
    if job.is_training:
        threading.Thread(target=train_for_ever, daemon=True).start()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    baseline = peak_resident_bytes()
    say(is_ready=True)
    while True:
        wait_for_command()
        started_at, loop_watch.worst = time.perf_counter(), 0
        for _ in range(job.repeats):
            average()
        say(seconds=(time.perf_counter() - started_at) / job.repeats)
        costs = {"stall": loop_watch.worst, "memory": peak_resident_bytes() - baseline}
        wait_for_command()
        findings = costs | {"is_right": values.hold_the_mean(job.codec), "digest": values.digest()}
        values.reset()
        say(findings=findings)


if __name__ == "__main__":
    main()
