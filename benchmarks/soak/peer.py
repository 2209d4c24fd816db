"""These are the processes of the soak. Each answers on a pipe with what only it can measure."""

import logging
import statistics
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.soak.measures import count_records
from peergrad.dht import DHT, AsyncDHT
from peergrad.monitor import import_monitor, open_socket
from peergrad.optim import Optimizer, Synchronous

RUN_ID, SEED = "soak", "127.0.0.1:4001"
WIDTH, BATCH_SECONDS, BATCHES_PER_STEP = 1024, 0.1, 64


def serve_as_seed(log: Path, pipe: Connection) -> None:
    _log_to(log)
    with DHT(listen=SEED, identity=log.with_suffix(".key")) as dht:
        _answer(pipe, dht, dict)


def monitor(log: Path, pipe: Connection) -> None:
    _log_to(log)
    with DHT(SEED) as dht, open_socket(0) as listener:
        dht.node.run(import_monitor()(dht.core, RUN_ID, listener).start())
        _answer(pipe, dht, dict)


def train(log: Path, pipe: Connection) -> None:
    _log_to(log)
    torch.set_num_threads(1)
    torch.seed()
    model, step_seconds = torch.nn.Linear(WIDTH, WIDTH), list[float]()

    def take_steps() -> dict[str, float]:
        taken, step_seconds[:] = step_seconds[:], []
        return {"seconds a step": round(statistics.median(taken), 3)} if taken else {}

    inner = torch.optim.AdamW(model.parameters())
    strategy = Synchronous(target_batch_size=BATCHES_PER_STEP)
    with DHT(SEED) as dht, Optimizer(inner, dht, run_id=RUN_ID, strategy=strategy) as opt:
        threading.Thread(target=_answer, args=[pipe, dht, take_steps], daemon=True).start()
        step, stepped_at = opt.global_step, time.monotonic()
        while True:
            time.sleep(BATCH_SECONDS)  # It stands in for a GPU.
            (loss := model(torch.randn(1, WIDTH)).square().mean()).backward()
            opt.publish(loss=loss)
            opt.step(batch_size=1)
            opt.zero_grad()
            if opt.global_step != step:
                step_seconds.append(time.monotonic() - stepped_at)
                step, stepped_at = opt.global_step, time.monotonic()


def _log_to(path: Path) -> None:
    logging.basicConfig(filename=path, format="%(asctime)s %(message)s")


def _answer(pipe: Connection, dht: DHT, more: Callable[[], dict[str, float]]) -> None:
    while pipe.recv():
        pipe.send({"DHT records": dht.node.run(_count_records(dht.core)), **more()})


async def _count_records(dht: AsyncDHT) -> int:
    return count_records(dht)
