"""Several ranks as one peer. It trains with others like it, and with training_loop.py:

torchrun --standalone --nproc-per-node 2 examples/torchrun_peer.py
python examples/training_loop.py --initial-peers ADDRESS
"""

import argparse
import hashlib
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from peergrad.dht import DHT
from peergrad.optim import Optimizer, SwarmDataLoader, Synchronous
from peergrad.p2p import add_node_flags, node_options_from

parser = argparse.ArgumentParser(description="Trains a small classifier, as one peer under DDP.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--steps", type=int, default=500, help="the swarm's step to stop at")
parser.add_argument("--min-peers", type=int, default=2, help="how many peers a step waits for")
parser.add_argument("--checkpoint-dir", metavar="FOLDER", help="where to save, and resume from")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()
if not dist.is_torchelastic_launched():
    parser.error("start it with torchrun --standalone --nproc-per-node 2")


def sample(count, seed):
    """Points, and whether each is outside a circle. The seed gives every peer the same ones."""
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return points, (points.norm(dim=1) > 1.2).long()


dist.init_process_group("gloo")
network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
model = nn.parallel.DistributedDataParallel(network)
dataset = TensorDataset(*sample(65536, seed=0))
inner = torch.optim.AdamW(model.parameters(), lr=0.05)

# Only the first rank talks to the swarm.
options = node_options_from(arguments)
with DHT(arguments.initial_peers, **options) if dist.get_rank() == 0 else nullcontext() as dht:
    if dht is not None:
        print(f"Join through {dht.addresses[0]}")
    with Optimizer(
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
        process_group=dist.group.WORLD,
        verbose=True,
    ) as opt:
        for points, labels in SwarmDataLoader(dataset, opt, batch_size=32):  # For each rank.
            loss = cross_entropy(model(points), labels)
            loss.backward()
            opt.publish(loss=loss)
            opt.step()
            opt.zero_grad()

points, labels = sample(1000, seed=1)
weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(  # In one write, since the ranks share a terminal.
    f"Step {opt.global_step}: the held-out loss is {cross_entropy(network(points), labels):.3f}\n"
    f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}\n",
    end="",
)
dist.destroy_process_group()
