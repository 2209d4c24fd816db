"""The recipe for slow links: DiLoCo with two-bit values, and Muon inside. Start two or more:

python examples/muon_diloco.py
python examples/muon_diloco.py --initial-peers ADDRESS

Muon takes the matrices of the transformer's blocks, and AdamW the rest. Muon computes in bfloat16,
so it is slow on a CPU that has no instructions for that.
"""

import argparse
import hashlib
import math
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Optimizer, SwarmDataLoader
from peergrad.p2p import add_node_flags, node_options_from

BATCH_SIZE, CONTEXT, WIDTH, WARM_UP_STEPS = 16, 64, 64, 50

parser = argparse.ArgumentParser(description="Trains a small language model with other peers.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--steps", type=int, default=15, help="the swarm's round to stop at")
parser.add_argument("--inner-steps", type=int, default=100, help="each peer's batches in a round")
parser.add_argument("--min-peers", type=int, default=2, help="how many peers a round waits for")
parser.add_argument("--checkpoint-dir", metavar="FOLDER", help="where to save, and resume from")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, rows):
        """Returns the loss of predicting each byte from those before it."""
        hidden = self.bytes(rows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), rows[:, 1:])


def schedule(step):
    """It counts inner steps, and not rounds."""
    done = min(step / (arguments.steps * arguments.inner_steps), 1)
    return min((step + 1) / WARM_UP_STEPS, 1) * (1 + math.cos(math.pi * done)) / 2


text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
training = text[:-4096].unfold(0, CONTEXT + 1, 1)
held_out = text[-4096:].unfold(0, CONTEXT + 1, CONTEXT)

model = Transformer()
matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
rest = [each for each in model.parameters() if all(each is not other for other in matrices)]
muon = torch.optim.Muon(matrices, lr=0.02, momentum=0.9, weight_decay=0.01)
adamw = torch.optim.AdamW(rest, lr=0.008)

with DHT(arguments.initial_peers, **node_options_from(arguments)) as dht:
    print(f"Join through {dht.addresses[0]}")
    with Optimizer(
        [muon, adamw],
        dht,
        run_id="muon",
        strategy=DiLoCo(inner_steps=arguments.inner_steps, codec="int2"),
        total_steps=arguments.steps * arguments.inner_steps,
        checkpoint_dir=arguments.checkpoint_dir,
        model=model,
        scheduler=[LambdaLR(muon, schedule), LambdaLR(adamw, schedule)],
        max_grad_norm=1,
        min_peers=arguments.min_peers,
        verbose=True,
    ) as opt:
        for rows in SwarmDataLoader(training, opt, batch_size=BATCH_SIZE):
            loss = model(rows)
            loss.backward()
            opt.publish(loss=loss)
            opt.step()  # A step of our own weights, and now and then a round.
            opt.zero_grad()

with torch.no_grad():
    weights = nn.utils.parameters_to_vector(model.parameters()).numpy()
    print(f"Step {opt.global_step}: the held-out loss is {model(held_out):.3f}")
    print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
