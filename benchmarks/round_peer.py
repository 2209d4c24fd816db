"""One peer of `round.py` and `links.py`. It imports only the system that it is asked to run."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from worker_process import say, wait_for_command


@dataclass(frozen=True)
class Job:
    rank: int
    peers: int
    values: int
    address: str
    """The first peer's. That one has none, and says its own."""
    ip: str = "127.0.0.1"
    interface: str = "lo"
    secret: str | None = None


def start_peergrad(job: Job, tensor: torch.Tensor) -> Callable[[], object]:
    from peergrad.averaging import Averager
    from peergrad.dht import DHT

    dht = DHT(job.address, listen=f"{job.ip}:0", secret=job.secret)
    if job.rank == 0:
        say(address=str(dht.addresses[0]))
    averager = Averager(dht, "benchmark", min_peers=job.peers)
    return lambda: averager.average([tensor])


def start_hivemind(job: Job, tensor: torch.Tensor) -> Callable[[], object]:
    import hivemind

    dht = hivemind.DHT(
        initial_peers=[job.address] if job.address else [],
        host_maddrs=[f"/ip4/{job.ip}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        use_relay=False,
        start=True,
    )
    if job.rank == 0:
        say(address=str(dht.get_visible_maddrs()[0]))
    # With a target size, it starts as soon as the group is full. It averages `tensor` in place.
    averager = hivemind.DecentralizedAverager(
        [tensor],
        dht,
        prefix="benchmark",
        target_group_size=job.peers,
        min_group_size=job.peers,
        start=True,
    )
    return lambda: averager.step()


def start_gloo(job: Job, tensor: torch.Tensor) -> Callable[[], object]:
    address = job.address
    if job.rank == 0:
        with socket.create_server((job.ip, 0)) as probe:
            address = f"tcp://{job.ip}:{probe.getsockname()[1]}"
        say(address=address)
    os.environ["GLOO_SOCKET_IFNAME"] = job.interface
    torch.distributed.init_process_group("gloo", address, rank=job.rank, world_size=job.peers)

    def average() -> None:
        torch.distributed.all_reduce(tensor)
        tensor.div_(job.peers)

    return average


def main() -> None:
    start = {"peergrad": start_peergrad, "hivemind": start_hivemind, "gloo": start_gloo}
    job = Job(**json.loads(sys.argv[2]))
    base = torch.randn(job.values, generator=torch.Generator().manual_seed(0))
    tensor = torch.empty_like(base)
    average = start[sys.argv[1]](job, tensor)
    correct = True
    while True:
        torch.mul(base, job.rank + 1, out=tensor)
        say(correct=correct)
        wait_for_command()
        started_at = time.perf_counter()
        average()
        say(seconds=time.perf_counter() - started_at)
        wait_for_command()
        correct = tensor.sub_(base, alpha=(job.peers + 1) / 2).abs_().max().item() < 1e-4


if __name__ == "__main__":
    main()
