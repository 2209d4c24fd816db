"""A task is a model, its text and the length of its training."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from peergrad.demo.model import ByteTransformer, split_into_rows, split_tokens
from peergrad.demo.text import read_text

PRETRAINED = "google/bert_uncased_L-2_H-128_A-2"
MASKED = slice(4, None, 7)


@dataclass(frozen=True, kw_only=True)
class Learner:
    """Holds one peer's model and data."""

    model: torch.nn.Module
    blocks: torch.nn.Module
    """Muon may take its matrices."""
    loss: Callable[[torch.Tensor], torch.Tensor]
    rows: torch.Tensor
    held_out: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Task:
    """A task builds a learner from torch's seed, and says how long that trains."""

    build: Callable[[], Learner]
    steps: int
    batch: int
    """The peers take this many rows together in each step."""


def _demo() -> Learner:
    rows, held_out = split_into_rows(bytearray(read_text([])), held_out_rows=2048)
    model = ByteTransformer(embedding_std=1.0)  # As torch initialises them.
    return Learner(
        model=model, blocks=model.body[:-2], loss=model.loss, rows=rows, held_out=held_out
    )


def download_pretrained() -> None:
    """Call it while there is a network. The peers have none, and find the files in the cache."""
    if not os.environ.get("HF_HUB_OFFLINE"):
        _pretrained()
        os.environ["HF_HUB_OFFLINE"] = "1"


def _pretrained() -> Learner:
    """Every seventh token of a row is masked. Rows begin anywhere, so each token has its turns."""
    from transformers import BertForMaskedLM, BertTokenizer

    model: Any = BertForMaskedLM.from_pretrained(PRETRAINED)
    tokenizer: Any = BertTokenizer.from_pretrained(PRETRAINED)
    lines = read_text([]).decode().splitlines(keepends=True)
    pages = ["".join(lines[start : start + 200]) for start in range(0, len(lines), 200)]
    pages = tokenizer(pages, add_special_tokens=False, verbose=False).input_ids
    rows, held_out = split_tokens(torch.tensor([token for page in pages for token in page]), 2048)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        inputs = rows.clone()
        inputs[:, 0], inputs[:, MASKED] = tokenizer.cls_token_id, tokenizer.mask_token_id
        logits = model.cls(model.bert(inputs).last_hidden_state[:, MASKED])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, MASKED].flatten())

    return Learner(model=model, blocks=model.bert.encoder, loss=loss, rows=rows, held_out=held_out)


TASKS = {
    "demo": Task(build=_demo, steps=1500, batch=64),
    "pretrained": Task(build=_pretrained, steps=1000, batch=16),
}
