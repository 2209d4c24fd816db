"""The Hugging Face `Trainer` as a peer. It needs peergrad-optim[transformers]. Start two or more:

python examples/hf_trainer.py
python examples/hf_trainer.py --initial-peers ADDRESS
"""

import argparse
import hashlib
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from peergrad.dht import DHT
from peergrad.optim import Synchronous
from peergrad.optim.transformers import PeerTrainer
from peergrad.p2p import add_node_flags, node_options_from

parser = argparse.ArgumentParser(description="Trains a tiny GPT-2 on bytes with other peers.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--steps", type=int, default=300, help="the swarm's step to stop at")
parser.add_argument("--min-peers", type=int, default=2, help="how many peers a step waits for")
parser.add_argument("--checkpoint-dir", metavar="FOLDER", help="where to save, and resume from")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()

text = Path(argparse.__file__).read_bytes()  # A text that every machine has.
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(list(text)).unfold(0, 32, 32)]
sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
training = TrainingArguments(
    max_steps=arguments.steps,  # The schedule, the logs and any checkpoints follow the swarm too.
    per_device_train_batch_size=8,
    learning_rate=0.01,
    warmup_steps=5,
    logging_steps=10,
    save_strategy="no",
    use_cpu=True,
)

with DHT(arguments.initial_peers, **node_options_from(arguments)) as dht:
    print(f"Join through {dht.addresses[0]}")
    trainer = PeerTrainer(
        model,
        training,
        train_dataset=rows[:-100],
        dht=dht,
        run_id="tiny-gpt2",
        strategy=Synchronous(target_batch_size=32),
        checkpoint_dir=arguments.checkpoint_dir,
        min_peers=arguments.min_peers,
    )
    trainer.train()

loss = trainer.evaluate(rows[-100:])["eval_loss"]
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"Step {trainer.state.global_step}: the held-out loss is {loss:.3f}")
print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
