"""A plain PyTorch loop as a peer. Start two or more, in any terminals:

python examples/training_loop.py
python examples/training_loop.py --initial-peers ADDRESS
"""

import argparse
import hashlib

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous
from peergrad.p2p import add_node_flags, node_options_from

parser = argparse.ArgumentParser(description="Trains a small classifier with other peers.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--steps", type=int, default=500, help="the swarm's step to stop at")
parser.add_argument("--min-peers", type=int, default=2, help="how many peers a step waits for")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()


def sample(count):
    """Points, and whether each is outside a circle. With no seed, each peer draws its own."""
    points = torch.randn(count, 2)
    return points, (points.norm(dim=1) > 1.2).long()


model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
inner = torch.optim.AdamW(model.parameters(), lr=0.05)

with DHT(arguments.initial_peers, **node_options_from(arguments)) as dht:
    print(f"Join through {dht.addresses[0]}")
    with Optimizer(  # If the run has begun, this loads its weights.
        inner,
        dht,
        run_id="circle",
        strategy=Synchronous(target_batch_size=256),
        batch_size=32,
        model=model,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(inner, arguments.steps),
        max_grad_norm=1,
        min_peers=arguments.min_peers,
        verbose=True,
    ) as opt:
        while opt.global_step < arguments.steps:
            points, labels = sample(32)
            loss = cross_entropy(model(points), labels)
            loss.backward()
            opt.publish(loss=loss)  # For `peergrad monitor`.
            opt.step()  # The weights change once the peers together have 256 samples.
            opt.zero_grad()

points, labels = sample(1000)
weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"Step {opt.global_step}: the held-out loss is {cross_entropy(model(points), labels):.3f}")
print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
