"""Fine-tunes a pretrained decoder as a pipeline, in which each peer loads only its own layers.

It needs transformers, and downloads the model, which may be any that is laid out as Llama is.
Start at least as many peers as there are stages. A peer of the first stage exports the result:

peergrad run --peers 3 -- examples/pipeline_finetune.py --output tuned
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from peergrad.dht import DHT
from peergrad.optim import SwarmDataLoader, Synchronous
from peergrad.remote import Pipeline

IGNORED = -100
WORDS = ["river", "stone", "window", "garden", "letter", "engine", "summer", "bridge", "candle"]
TEXTS = [f"{one} and {other}, in reverse: {other} and {one}." for one in WORDS for other in WORDS]

parser = argparse.ArgumentParser(description="Fine-tunes a decoder that is split among peers.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--stages", type=int, default=3)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", required=True, help="a folder for from_pretrained to read")
parser.add_argument("--checkpoint-dir")
arguments = parser.parse_args()

folder = Path(arguments.model)
if not folder.is_dir():
    folder = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors"]))
config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"


def empty_model():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


class Elsewhere(nn.Module):
    """Takes the place of a layer that another stage holds, so that ours keep their names."""

    def forward(self, hidden, *_, **__):
        return hidden


class DecoderStage(nn.Module):
    """Holds a run of the layers, under the names that they have in the whole model."""

    def __init__(self, index):
        super().__init__()
        whole, self.is_last = empty_model(), index == arguments.stages - 1
        self.model = model = whole.model
        for number in range(len(model.layers)):
            if number * arguments.stages // len(model.layers) != index:
                model.layers[number] = Elsewhere()
        model.embed_tokens = model.embed_tokens if index == 0 else None
        model.norm = model.norm if self.is_last else nn.Identity()
        model.rotary_emb = type(model.rotary_emb)(config)  # No file has its table.
        self.lm_head = whole.lm_head if self.is_last else nn.Identity()
        self.load_state_dict(read_weights(self.state_dict()), assign=True)
        self.to(device).train()

    def forward(self, attention_mask, input_ids=None, inputs_embeds=None):
        hidden = self.model(input_ids, attention_mask, inputs_embeds=inputs_embeds, use_cache=False)
        hidden = self.lm_head(hidden.last_hidden_state)
        return (
            hidden if self.is_last else {"attention_mask": attention_mask, "inputs_embeds": hidden}
        )


def read_weights(names):
    """A head that is tied to the embedding is stored only under that one's name."""
    aliases = {"lm_head.weight": "model.embed_tokens.weight"} if config.tie_word_embeddings else {}
    weights = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            stored = {name: aliases.get(name, name) for name in names}
            present = set(file.keys())
            weights |= {n: file.get_tensor(s).float() for n, s in stored.items() if s in present}
    return weights


def collate(texts):
    inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    return inputs, inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED)[:, 1:]


def token_loss(logits, targets):
    """The count weights each micro-batch by its tokens, and not by its rows."""
    loss = cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten())
    return loss, (targets != IGNORED).sum()


tie = {0: "model.embed_tokens.weight", -1: "lm_head.weight"}
held_out = [collate(TEXTS[:8])]
with (
    DHT.from_env() as dht,
    Pipeline(
        dht,
        run_id="pipeline-finetune",
        stages=[partial(DecoderStage, index) for index in range(arguments.stages)],
        tied=[tie] if config.tie_word_embeddings else [],
        loss=token_loss,
        optimizer=lambda module: torch.optim.AdamW(module.parameters(), lr=1e-4),
        strategy=Synchronous(target_batch_size=16),
        max_grad_norm=1.0,
        total_steps=arguments.steps,
        checkpoint_dir=arguments.checkpoint_dir,
    ) as pipeline,
):
    print(f"This peer holds stage {pipeline.stage}", flush=True)
    batches = SwarmDataLoader(TEXTS[8:], pipeline, batch_size=4, collate_fn=collate)
    while not pipeline.finished:
        loss = pipeline.step(batches)
        print(f"step {pipeline.global_step}: the loss is {loss:.3f}", flush=True)
    print(f"The held-out loss is {pipeline.evaluate(held_out):.4f}", flush=True)
    if pipeline.stage == 0:
        model = empty_model()
        model.load_state_dict(pipeline.gather_state_dict(), assign=True)
        model.tie_weights()
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
        print(f"The model is in {arguments.output}")
