"""A real run in this process, and the monitor's command beside it."""

import http.client
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous

PEERGRAD = Path(sys.executable).with_name("peergrad")


class Trainer:
    def __init__(self, dht, **options):
        self.id, self.model = str(dht.peer_id), torch.nn.Linear(8, 1)
        self.opt = Optimizer(
            torch.optim.Adam(self.model.parameters(), lr=0.01),
            dht,
            run_id="my run",
            batch_size=4,
            strategy=Synchronous(target_batch_size=8),
            model=self.model,
            **options,
        )

    def train(self, until):
        while self.opt.global_step < until:
            inputs = torch.randn(4, 8)
            loss = (self.model(inputs).squeeze(1) - inputs.sum(1)).square().mean()
            loss.backward()
            self.opt.publish(loss=loss)
            self.opt.step()
            self.opt.zero_grad()


class MonitorProcess:
    def __init__(self, process):
        self.process = process
        welcome = process.stdout.readline()
        assert welcome.startswith("The monitor is at http://127.0.0.1:"), process.stderr.read()
        self.url = welcome.split()[-1]

    def ask(self, path, method="GET", **headers):
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, path):
        return json.loads(self.ask(path).text, parse_constant=pytest.fail)

    def status_once(self, condition):
        """The page has no way to be told either, so it asks until the test's time is up."""
        while not condition(status := self.json("/status.json")):
            with suppress(subprocess.TimeoutExpired):
                pytest.fail(f"the monitor ended with status {self.process.wait(0.05)}")
        return status


class Run:
    def __init__(self, stack):
        self._stack = stack
        self.seed = stack.enter_context(DHT())

    def join(self, **options):
        trainer = Trainer(self._stack.enter_context(DHT(self.seed.addresses)), **options)
        self._stack.enter_context(trainer.opt)
        return trainer

    def train(self, trainers, until):
        with ThreadPoolExecutor(len(trainers)) as threads:
            list(threads.map(lambda each: each.train(until), trainers))

    def monitor(self, *flags):
        command = [PEERGRAD, "monitor", "--run-id", "my run", "--port", 0, *flags]
        process = subprocess.Popen(
            [*map(str, command), "--initial-peers", str(self.seed.addresses[0])],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return MonitorProcess(process)


@pytest.fixture
def run():
    with ExitStack() as stack:
        yield Run(stack)
