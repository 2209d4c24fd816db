"""One process of the benchmark. Its arguments are what it is to do, and a `Job` in JSON."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.rounds.peer import peak_resident_bytes
from benchmarks.training.costs.job import BATCH_SIZE, STRATEGIES, Job, Learner
from peergrad.dht import DHT, AsyncDHT
from peergrad.optim import Optimizer, Synchronous, save_checkpoint
from peergrad.optim.testing import SimulatedPeer
from peergrad.p2p.testing import Simulation
from tools.devices import BusMeter, choose_device, standin
from tools.worker import say, wait_for_command

CPU = torch.device("cpu")
TIMED_CALLS = 7
METERED_STEPS = 2


def hold_memory(job: Job) -> None:
    """After each command, it says how far its peak has risen above that of the bare imports."""
    torch.optim.AdamW([torch.zeros(1)])  # The first optimizer imports much of torch.
    baseline = peak_resident_bytes()
    learner, opt = Learner(job, CPU), None
    if job.strategy is not None:
        dht = DHT(job.address)
        say(address=str(dht.addresses[0]))
        opt = Optimizer(
            learner.inner,
            dht,
            run_id="costs",
            strategy=STRATEGIES[job.strategy],
            batch_size=BATCH_SIZE,
            model=learner.model,
            min_peers=2,
            overlap=job.overlap,
        )
    while True:
        say(peak=peak_resident_bytes() - baseline)
        command = wait_for_command()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        if opt is None:
            for _ in range(int(command)):
                learner.backward()
                learner.inner.step()
        elif command == "save":
            with tempfile.TemporaryDirectory() as folder:
                save_checkpoint(opt.state_dict(), Path(folder, "step"))
        elif command == "leave":
            opt.close()
        else:
            while opt.global_step < int(command):
                learner.backward()
                opt.step()


def time_steps(job: Job) -> None:
    """A lone peer has no network, so it shows what `step()` itself costs."""
    device = choose_device() if job.on_device else CPU
    learner = Learner(job, device)

    def seconds_of(call: Callable[[], object]) -> float:
        seconds = []
        for _ in range(2 + TIMED_CALLS):
            learner.backward()
            _finish_kernels(device)
            started_at = time.perf_counter()
            call()
            _finish_kernels(device)
            seconds.append(time.perf_counter() - started_at)
        return statistics.median(seconds[2:])

    found = {"plain": seconds_of(learner.inner.step)}
    for name, target in ("batch", 10**9), ("global", BATCH_SIZE):
        strategy = Synchronous(target_batch_size=target)
        with (
            DHT() as dht,
            Optimizer(
                learner.inner, dht, run_id="costs", strategy=strategy, batch_size=BATCH_SIZE
            ) as opt,
        ):
            found[name] = seconds_of(opt.step)
    say(seconds=found)


async def meter_device(job: Job, sim: Simulation, device: torch.device) -> None:
    """A peer on the device trains beside one on the CPU. One thread does all, for the meter."""
    assert job.strategy is not None
    seed = await AsyncDHT(node=await sim.add_host().start_node()).start()
    peers = []
    for place in device, CPU:
        host, learner = sim.add_host(), Learner(job, place)
        peer = SimulatedPeer(
            learner.inner,
            await AsyncDHT(node=await host.start_node(seed.addresses)).start(),
            host=host,
            run_id="costs",
            strategy=STRATEGIES[job.strategy],
            model=learner.model,
            min_peers=2,
            max_grad_norm=1.0,
            overlap=job.overlap,
        )
        peers.append((learner, await peer.start()))

    async def train(learner: Learner, peer: SimulatedPeer, until: int) -> None:
        while peer.global_step < until:
            await asyncio.sleep(1)
            learner.backward()
            await peer.step(batch_size=BATCH_SIZE)

    await asyncio.gather(*(train(*each, 1) for each in peers))
    with BusMeter() as meter:
        await asyncio.gather(*(train(*each, 1 + METERED_STEPS) for each in peers))
    is_standin = device.type == standin.NAME
    say(
        device={
            "name": device.type,
            "to_host": meter.to_host / METERED_STEPS,
            "to_device": meter.to_device / METERED_STEPS,
            "peak": standin.Memory.peak if is_standin else torch.accelerator.max_memory_allocated(),
        }
    )


def _finish_kernels(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.synchronize()


def main(task: str, job: Job) -> None:
    if task == "memory":
        hold_memory(job)
    elif task == "time":
        time_steps(job)
    else:
        sim, device = Simulation(), choose_device()
        with standin.having(defers=False) if device.type == standin.NAME else nullcontext():
            sim.run(meter_device(job, sim, device))


if __name__ == "__main__":
    main(sys.argv[1], Job(**json.loads(sys.argv[2])))
