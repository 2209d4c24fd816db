"""This is one process of `speed.py`. It imports only the system that it is asked to run."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch
from torch import nn

from tools.worker import say, wait_for_command

Expert: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

NAMES = [f"expert.{index}" for index in range(4)]
MAX_BATCH_SIZE = 4096


class FeedForward(nn.Module):
    """It has the layers of hivemind's `ffn` expert."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width, eps=1e-12)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.norm(inputs + self.layers(inputs))
        return outputs


def serve_peergrad(width: int, address: str) -> Any:
    from peergrad.dht import DHT
    from peergrad.remote import ModuleServer

    dht, experts = DHT(address), {name: FeedForward(width) for name in NAMES}
    optimizer = torch.optim.Adam(
        each for expert in experts.values() for each in expert.parameters()
    )
    ModuleServer(dht, experts, optimizer=optimizer, batch_dim=0)
    return str(dht.addresses[0])


def serve_hivemind(width: int, address: str) -> Any:
    from hivemind.moe.server import ModuleBackend, Server
    from hivemind.utils.tensor_descr import BatchTensorDescriptor

    from benchmarks.harness.hivemind_dht import address_of, start_hivemind_dht

    dht, backends = start_hivemind_dht(address), {}
    for name in NAMES:
        backends[name] = ModuleBackend(
            name,
            expert := FeedForward(width),
            optimizer=torch.optim.Adam(expert.parameters()),
            args_schema=(BatchTensorDescriptor(width),),
            outputs_schema=BatchTensorDescriptor(width),
            max_batch_size=MAX_BATCH_SIZE,
        )
    Server(dht, backends, num_connection_handlers=2, device="cpu", start=True)
    return address_of(dht)


def peergrad_experts(width: int, address: str) -> list[Expert]:
    from peergrad.dht import DHT
    from peergrad.remote import RemoteModule

    dht = DHT(address)
    return [RemoteModule(dht, name) for name in NAMES]


def hivemind_experts(width: int, address: str) -> list[Expert]:
    from hivemind.moe.server.dht_handler import get_experts

    from benchmarks.harness.hivemind_dht import start_hivemind_dht

    dht = start_hivemind_dht(address)
    while None in (experts := get_experts(dht, NAMES)):
        time.sleep(0.2)
    return list(experts)


def local_experts(width: int, address: str) -> list[Expert]:
    """Like a served one, each takes a step of Adam after its backward pass."""

    def make() -> Expert:
        optimizer = torch.optim.Adam((module := FeedForward(width)).parameters())

        def call(inputs: torch.Tensor) -> torch.Tensor:
            if module.norm.weight.grad is not None:
                optimizer.step()
                optimizer.zero_grad()
            return module.forward(inputs)

        return call

    return [make() for _ in NAMES]


def keep_calling(
    expert: Expert, rows: int, width: int, has_backward: bool, seconds: float
) -> list[float]:
    """Returns the time of each call."""
    inputs, gradient, times = torch.randn(rows, width), torch.randn(rows, width), list[float]()
    end = time.perf_counter() + seconds
    while (started_at := time.perf_counter()) < end:
        with torch.set_grad_enabled(has_backward):
            outputs = expert(inputs.detach().requires_grad_(has_backward))
        if has_backward:
            torch.autograd.backward(outputs, gradient)
        times.append(time.perf_counter() - started_at)
    assert outputs.shape == inputs.shape
    assert outputs.isfinite().all()
    return times


def main() -> None:
    system, role, width, address = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
    if role == "server":
        serve = {"peergrad": serve_peergrad, "hivemind": serve_hivemind}[system]
        say(address=serve(width, address))
        wait_for_command()
    connect = {"peergrad": peergrad_experts, "hivemind": hivemind_experts, "local": local_experts}
    experts = connect[system](width, address)
    while True:
        callers, rows, has_backward, seconds = json.loads(wait_for_command())
        started_at = time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            arguments = rows, width, has_backward, seconds
            chosen = (experts[index % len(experts)] for index in range(callers))
            futures = [pool.submit(keep_calling, each, *arguments) for each in chosen]
        times = [each for future in futures for each in future.result()]
        rate = rows * len(times) / (time.perf_counter() - started_at)
        say(result=[rate, statistics.median(times), max(times)])


if __name__ == "__main__":
    main()
