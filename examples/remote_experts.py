"""A language model whose feed-forward layer is a mixture of experts on four other processes.

It starts those servers itself. Every so many steps it kills one, and starts another in its place,
which resumes from the last checkpoint if the run has lasted long enough to have one:

python examples/remote_experts.py
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

from peergrad.dht import DHT
from peergrad.remote import ModuleServer, RemoteMixtureOfExperts

WIDTH, CONTEXT, ROW = 96, 8, 4

parser = argparse.ArgumentParser(description="Trains with remote experts while servers are killed.")
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--servers", type=int, default=4, help=f"each has a row of {ROW} experts")
parser.add_argument("--kill-every", type=int, default=300, metavar="STEPS")
parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
arguments = parser.parse_args()
torch.set_num_threads(1)  # The processes share one machine.


def serve(address, row, folder):
    experts = {
        f"ffn.{row}.{column}": nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        for column in range(ROW)
    }
    optimizer = torch.optim.AdamW([p for e in experts.values() for p in e.parameters()], lr=2e-3)
    options = {"batch_dim": 0, "max_grad_norm": 1, "checkpoint_dir": Path(folder, row)}
    with DHT(address) as dht, ModuleServer(dht, experts, optimizer=optimizer, **options):
        print(flush=True)
        sys.stdin.read()  # It ends when the trainer does.


class Model(nn.Module):
    """Predicts each byte from the few before it."""

    def __init__(self, dht):
        super().__init__()
        self.embedding, self.mixer = nn.Embedding(256, WIDTH), nn.Conv1d(WIDTH, WIDTH, CONTEXT)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        self.experts = RemoteMixtureOfExperts(
            dht,
            "ffn",
            in_features=WIDTH,
            grid_size=(arguments.servers, ROW),
            k=2,
            backward_k_min=0,  # A kill between the passes then costs only a part of one gradient.
        )

    def forward(self, text):
        hidden = self.mixer(pad(self.embedding(text).mT, (CONTEXT - 1, 0))).mT
        return self.head(hidden + self.experts(self.norm(hidden)))


def train(dht, stack):
    def start(row):
        command = [sys.executable, __file__, "--serve", str(dht.addresses[0]), str(row), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return stack.enter_context(subprocess.Popen(command, **pipes))

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    servers = list(map(start, range(arguments.servers)))
    for server in servers:
        server.stdout.readline()
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    data = torch.frombuffer(bytearray().join(map(Path.read_bytes, sources)), dtype=torch.uint8)
    model, victims, losses = Model(dht), itertools.cycle(range(arguments.servers)), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, arguments.steps + 1):
        text = data[torch.randint(len(data) - 65, (8, 1)) + torch.arange(65)].long()
        loss = cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
        losses.append(loss.item())
        if step % arguments.kill_every == 0:
            print(f"Step {step}: the loss is {statistics.mean(losses):.3f}", flush=True)
            losses.clear()
            if step < arguments.steps:
                print(f"Killing server {(row := next(victims))} between the two passes")
                servers[row].kill()
                servers[row] = start(row)
        (loss + 0.01 * model.experts.balancing_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    for server in servers:
        server.communicate()


if arguments.serve:
    serve(*arguments.serve)
else:
    with DHT() as dht, ExitStack() as stack:
        train(dht, stack)
