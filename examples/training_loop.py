"""A plain PyTorch loop as a peer. Start two or more, in any terminals:

python examples/training_loop.py
python examples/training_loop.py --initial-peers ADDRESS
"""

import argparse
import hashlib

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from peergrad.dht import DHT
from peergrad.optim import Optimizer, SwarmDataLoader, Synchronous
from peergrad.p2p import add_node_flags, node_options_from

parser = argparse.ArgumentParser(description="Trains a small classifier with other peers.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--steps", type=int, default=500, help="the swarm's step to stop at")
parser.add_argument("--min-peers", type=int, default=2, help="how many peers a step waits for")
parser.add_argument("--checkpoint-dir", metavar="FOLDER", help="where to save, and resume from")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()


def sample(count, seed):
    """Points, and whether each is outside a circle. The seed gives every peer the same ones."""
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return points, (points.norm(dim=1) > 1.2).long()


model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
dataset = TensorDataset(*sample(65536, seed=0))
inner = torch.optim.AdamW(model.parameters(), lr=0.05)

with DHT(arguments.initial_peers, **node_options_from(arguments)) as dht:
    print(f"Join through {dht.addresses[0]}")
    with Optimizer(  # If the run has begun or been saved, this loads its weights.
        inner,
        dht,
        run_id="circle",
        strategy=Synchronous(target_batch_size=256),
        model=model,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(inner, arguments.steps),
        total_steps=arguments.steps,
        checkpoint_dir=arguments.checkpoint_dir,
        max_grad_norm=1,
        min_peers=arguments.min_peers,
        verbose=True,
    ) as opt:
        # No two peers get the same sample in an epoch. The loop ends when the run has finished.
        for points, labels in SwarmDataLoader(dataset, opt, batch_size=32):
            loss = cross_entropy(model(points), labels)
            loss.backward()
            opt.publish(loss=loss)  # For `peergrad monitor`.
            opt.step()  # The weights change once the peers together have 256 samples.
            opt.zero_grad()

points, labels = sample(1000, seed=1)
weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"Step {opt.global_step}: the held-out loss is {cross_entropy(model(points), labels):.3f}")
print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
