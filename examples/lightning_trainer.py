"""A Lightning `Trainer` as a peer. It needs peergrad-optim[lightning]. Start two or more:

python examples/lightning_trainer.py
python examples/lightning_trainer.py --initial-peers ADDRESS
"""

import argparse
import hashlib

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from peergrad.dht import DHT
from peergrad.optim import Synchronous
from peergrad.optim.lightning import PeerCallback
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


class Classifier(lightning.LightningModule):
    """Nothing in it knows of the swarm."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self.network(points), labels)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


model = Classifier()

with DHT(arguments.initial_peers, **node_options_from(arguments)) as dht:
    print(f"Join through {dht.addresses[0]}")
    peer = PeerCallback(
        dht,
        run_id="lightning",
        strategy=Synchronous(target_batch_size=256),
        checkpoint_dir=arguments.checkpoint_dir,
        min_peers=arguments.min_peers,
    )
    trainer = lightning.Trainer(
        callbacks=[peer],
        max_steps=arguments.steps,  # The schedule, and any logs and checkpoints, follow the swarm.
        gradient_clip_val=1,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(
        model, DataLoader(TensorDataset(*sample(8192, seed=0)), batch_size=32, shuffle=True)
    )

weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
loss = model.training_step(sample(1000, seed=1))
print(f"Step {trainer.global_step}: the held-out loss is {loss:.3f}")
print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
