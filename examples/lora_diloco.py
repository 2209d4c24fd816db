"""A LoRA fine-tune with DiLoCo. It needs transformers and peft. Start two or more:

python examples/lora_diloco.py --data book.txt
python examples/lora_diloco.py --data book.txt --initial-peers ADDRESS

Each peer downloads the model for itself. Only the adapters travel, in 8 bits, once in ten batches.
"""

import argparse
import hashlib
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Optimizer, SwarmDataLoader
from peergrad.p2p import add_node_flags, node_options_from

BATCH_SIZE, CONTEXT, HELD_OUT_ROWS = 2, 32, 8

parser = argparse.ArgumentParser(description="Fine-tunes a language model with other peers.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--steps", type=int, default=30, help="the swarm's round to stop at")
parser.add_argument("--inner-steps", type=int, default=10, help="each peer's batches in a round")
parser.add_argument("--min-peers", type=int, default=2, help="how many peers a round waits for")
parser.add_argument(
    "--data", type=Path, default=argparse.__file__, help="a text file that all peers have"
)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
parser.add_argument("--output", help="a folder to save the adapters in")
parser.add_argument("--checkpoint-dir", metavar="FOLDER", help="where to save, and resume from")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()

try:
    text = arguments.data.read_text(encoding="utf-8-sig")
except OSError as error:
    parser.error(f"cannot read {arguments.data}: {error.strerror}")
except UnicodeDecodeError:
    parser.error(f"{arguments.data} is not UTF-8 text; save it as UTF-8")
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(" ".join(text.split()), verbose=False).input_ids
if len(tokens) < (needed := 2 * HELD_OUT_ROWS * CONTEXT):
    parser.error(f"{arguments.data} is too short: it has {len(tokens)} tokens, and needs {needed}")
rows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
training, held_out = rows[:-HELD_OUT_ROWS], rows[-HELD_OUT_ROWS:]

lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model), lora)
adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]


@torch.no_grad()
def evaluate():
    return model.eval()(held_out, labels=held_out).loss


print(f"Before training, the held-out loss is {evaluate():.3f}")
model.train()
with DHT(arguments.initial_peers, **node_options_from(arguments)) as dht:
    print(f"Join through {dht.addresses[0]}")
    with Optimizer(
        torch.optim.AdamW(adapters, lr=0.003),
        dht,
        run_id="lora",
        strategy=DiLoCo(inner_steps=arguments.inner_steps, codec="int8"),
        total_steps=arguments.steps * arguments.inner_steps,
        checkpoint_dir=arguments.checkpoint_dir,
        model=model,
        max_grad_norm=1,
        min_peers=arguments.min_peers,
        verbose=True,
    ) as opt:
        for batch in SwarmDataLoader(training, opt, batch_size=BATCH_SIZE):
            loss = model(batch, labels=batch).loss
            loss.backward()
            opt.publish(loss=loss)
            opt.step()  # A step of our own adapters, and now and then a round.
            opt.zero_grad()

if arguments.output:
    model.save_pretrained(arguments.output)
weights = torch.nn.utils.parameters_to_vector(adapters).detach().numpy()
print(f"Step {opt.global_step}: the held-out loss is {evaluate():.3f}")
print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
