"""Tunes a prompt for distilgpt2, whose frozen blocks are served by three other processes.

It needs transformers, and downloads the model. At the end it repeats the tuning in one process, and
compares the two prompts:

python examples/prompt_tuning.py
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from peergrad.dht import DHT
from peergrad.remote import ModuleServer, RemoteModule

MODEL, SERVERS, PROMPT_TOKENS = "distilbert/distilgpt2", 3, 8
TEXTS = [
    "cold is the opposite of hot.",
    "up is the opposite of down.",
    "old is the opposite of new.",
]

parser = argparse.ArgumentParser(description="Tunes a prompt through blocks on other peers.")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
arguments = parser.parse_args()
torch.set_num_threads(1)  # The processes share one machine.
model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa").requires_grad_(
    False
)


class Blocks(nn.Module):
    """Runs one server's share of the blocks. With `sdpa` and no mask, attention is causal."""

    def __init__(self, index):
        super().__init__()
        count = len(model.transformer.h) // SERVERS
        self.blocks = model.transformer.h[index * count : (index + 1) * count]

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


def serve(address, index):
    modules = {f"blocks.{index}": Blocks(int(index))}
    with DHT(address) as dht, ModuleServer(dht, modules, batch_dim=0):
        print(flush=True)
        sys.stdin.read()  # It ends when the tuner does.


def tune(run_model):
    """Only the prompt learns. `run_model` turns embeddings into logits."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXTS, return_tensors="pt")["input_ids"]
    embed = model.transformer.wte
    prompt = nn.Parameter(embed.weight[1000 : 1000 + PROMPT_TOKENS].clone())
    optimizer, losses = torch.optim.Adam([prompt], lr=0.01), []
    for _ in range(arguments.steps):
        logits = run_model(torch.cat([prompt.expand(len(tokens), -1, -1), embed(tokens)], dim=1))
        loss = cross_entropy(logits[:, PROMPT_TOKENS - 1 : -1].flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    return prompt.detach()


def tune_remotely(dht, stack):
    command = [sys.executable, __file__, "--serve", str(dht.addresses[0])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    servers = [subprocess.Popen([*command, str(index)], **pipes) for index in range(SERVERS)]
    for server in map(stack.enter_context, servers):
        server.stdout.readline()
    blocks = nn.Sequential(*(RemoteModule(dht, f"blocks.{index}") for index in range(SERVERS)))

    def run_model(embeddings):
        hidden = embeddings + model.transformer.wpe(torch.arange(embeddings.shape[1]))
        return model.lm_head(model.transformer.ln_f(blocks(hidden)))

    return tune(run_model)


if arguments.serve:
    serve(*arguments.serve)
else:
    with DHT() as dht, ExitStack() as stack:
        print("With remote blocks,", end=" ")
        remote = tune_remotely(dht, stack)
    print("In one process,", end=" ")
    local = tune(lambda embeddings: model(inputs_embeds=embeddings).logits)
    print(f"The prompts differ by at most {(remote - local).abs().max():.1e}")
