"""One trainer of ALBERT's masked-language task, on the bytes of local text. It needs transformers.

python examples/albert.py --data book.txt
python examples/albert.py --data book.txt --initial-peers ADDRESS

albert_swarm.py starts five of these, with a monitor.
"""

import argparse
import hashlib
import os
import signal
import sysconfig
from pathlib import Path

import torch
from transformers import AlbertConfig, AlbertForMaskedLM, get_linear_schedule_with_warmup

from peergrad.averaging import Float16
from peergrad.dht import DHT
from peergrad.optim import Optimizer, SwarmDataLoader, Synchronous
from peergrad.p2p import add_node_flags, node_options_from

BATCH_SIZE, LENGTH, MASK, IGNORED = 8, 64, 256, -100

parser = argparse.ArgumentParser(description="Pre-trains a small ALBERT with other peers.")
parser.add_argument("--initial-peers", nargs="*", default=[], metavar="ADDRESS")
parser.add_argument("--data", type=Path, nargs="+", help="text (default: Python's own source)")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--name", help="what the monitor calls this peer")
parser.add_argument("--min-peers", type=int, default=1, help="a step waits for so many")
parser.add_argument("--checkpoint-dir", metavar="FOLDER", help="where to save, and resume from")
parser.add_argument("--die-at", type=int, metavar="STEP", help="get killed in that step's round")
add_node_flags(parser)  # Such as --listen and --secret-file, for other machines.
arguments = parser.parse_args()


class Tripwire(Float16):
    """For `--die-at`: with no error feedback, a codec first decodes in mid-round.

    A run of your own would say `codec="fp16"`.
    """

    is_armed = False

    def decode_blocks(self, records, dtype):
        if self.is_armed:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().decode_blocks(records, dtype)


def read_as_utf8(path):
    try:
        return path.read_text(encoding="utf-8-sig").encode()
    except OSError as error:
        parser.error(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        parser.error(f"{path} is not UTF-8 text; save it as UTF-8")


paths = arguments.data or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
if len(text := bytearray().join(map(read_as_utf8, paths))) < LENGTH:
    parser.error(f"the text is too short, at {len(text)} bytes; it needs {LENGTH}")
rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, LENGTH, 1)

sizes = {"embedding_size": 64, "hidden_size": 128, "intermediate_size": 512}
config = AlbertConfig(vocab_size=MASK + 1, num_hidden_layers=3, num_attention_heads=4, **sizes)
model = AlbertForMaskedLM(config)  # A joiner gets the swarm's weights, so no seed is needed.
inner = torch.optim.AdamW(model.parameters(), lr=2e-3)

with (
    DHT(arguments.initial_peers, **node_options_from(arguments)) as dht,
    Optimizer(
        inner,
        dht,
        run_id="albert",
        name=arguments.name,
        total_steps=arguments.steps,
        checkpoint_dir=arguments.checkpoint_dir,
        strategy=Synchronous(target_batch_size=64, codec=Tripwire(), error_feedback=False),
        model=model,
        scheduler=get_linear_schedule_with_warmup(inner, arguments.steps // 10, arguments.steps),
        max_grad_norm=1.0,
        min_peers=arguments.min_peers,
    ) as opt,
):
    print(f"Join through {dht.addresses[0]} at step {opt.global_step}", flush=True)
    for batch in SwarmDataLoader(rows, opt, batch_size=BATCH_SIZE):
        step, tokens = opt.global_step, batch.long()
        Tripwire.is_armed = arguments.die_at is not None and step + 1 >= arguments.die_at
        masked = torch.rand(tokens.shape) < 0.15
        loss = model(tokens.masked_fill(masked, MASK), labels=tokens.where(masked, IGNORED)).loss
        loss.backward()
        opt.publish(loss=loss)
        opt.step()
        opt.zero_grad()
        if opt.global_step > step:
            print(f"Step {opt.global_step}: loss {loss.item():.3f}", flush=True)

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print(f"Digest of the weights: {hashlib.sha256(weights.numpy()).hexdigest()[:16]}")
