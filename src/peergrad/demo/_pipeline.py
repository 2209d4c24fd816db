"""With `--stages`, each peer of the demo holds one stage of the model, and runs this loop."""

from collections.abc import Iterator
from functools import partial
from typing import Self

import torch
from torch.nn import functional

from peergrad.demo._messages import PeerJob, PeerJoined, PeerOutcome, PeerProgress
from peergrad.demo._plans import BATCH_SIZE, RUN_ID
from peergrad.demo._training import (
    HELD_OUT_ROWS,
    LEARNING_RATE,
    EndlessRows,
    held_out_loss,
    make_scheduler,
    outcome_of,
)
from peergrad.demo.model import ByteStage, ByteTransformer, split_into_rows
from peergrad.dht import DHT
from peergrad.optim import SwarmDataLoader, Synchronous
from peergrad.remote import Pipeline


class DemoStageTrainer:
    """Joins the run when it is made, and serves its stage until it is closed."""

    def __init__(self, job: PeerJob, dht: DHT, text: bytearray) -> None:
        config = job.config
        torch.manual_seed(config.guest << 16 | job.number)
        self._peer_id = str(dht.peer_id)
        self._training, self._held_out = split_into_rows(text, HELD_OUT_ROWS)
        self._loss_before = held_out_loss(ByteTransformer(), self._held_out)
        self._pipeline = Pipeline(
            dht,
            run_id=RUN_ID,
            name=job.name,
            stages=[partial(ByteStage, each, config.stages) for each in range(config.stages)],
            stage=job.stage,
            loss=lambda logits, targets: functional.cross_entropy(logits.mT, targets),
            optimizer=lambda module: torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE),
            scheduler=partial(make_scheduler, steps=config.steps),
            strategy=Synchronous(target_batch_size=config.target_batch_size),
            codec=config.codec,
            max_grad_norm=1.0,
            total_steps=config.steps,
            checkpoint_dir=job.checkpoint_dir,
        )

    def joined(self) -> PeerJoined:
        return PeerJoined(step=self._pipeline.global_step, held_out_loss=None)

    def train(self) -> Iterator[PeerProgress]:
        pipeline, rows = self._pipeline, EndlessRows(self._training)
        batches = SwarmDataLoader(rows, pipeline, batch_size=BATCH_SIZE, collate_fn=_as_pair)
        while not pipeline.finished:
            if (loss := pipeline.step(batches)) is not None:
                yield PeerProgress(step=pipeline.global_step, loss=loss, samples=None)

    def outcome(self) -> PeerOutcome:
        model = ByteTransformer()
        model.load_state_dict(self._pipeline.gather_state_dict())
        return outcome_of(model, self._held_out, self._peer_id, self._loss_before, bytes_sent=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipeline.close()


def _as_pair(rows: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    batch = torch.stack(rows).long()
    return batch[:, :-1], batch[:, 1:]
