"""Each peer of the demo runs this ordinary training loop."""

import math
from collections.abc import Iterator
from typing import Self

import torch
from torch.optim.lr_scheduler import LambdaLR

from peergrad.demo._messages import PeerJob, PeerJoined, PeerOutcome, PeerProgress
from peergrad.demo._plans import BATCH_SIZE, RUN_ID, make_plan
from peergrad.demo.model import ByteTransformer, split_into_rows
from peergrad.demo.text import MAX_BYTES
from peergrad.dht import DHT
from peergrad.optim import Optimizer, SwarmDataLoader

LEARNING_RATE = 3e-3
WARM_UP_FRACTION = 0.05
HELD_OUT_ROWS = 256
SAMPLE_BYTES = 300


class EndlessRows:
    """Gives any text the same length, since a guest may bring a text of its own."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return MAX_BYTES

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._rows[index % len(self._rows)]


class DemoTrainer:
    """Joins the run when it is made, and serves its state until it is closed."""

    def __init__(self, job: PeerJob, dht: DHT, text: bytearray) -> None:
        config = job.config
        # Each peer draws its own weights.
        torch.manual_seed(config.guest << 16 | job.number)
        self._steps, self._bytes_sent = config.steps, 0
        self._plan = plan = make_plan(config.strategy, config.codec, config.target_batch_size)
        self._peer_id = str(dht.peer_id)
        self._training, self._held_out = split_into_rows(text, HELD_OUT_ROWS)
        self._model = ByteTransformer()
        self._loss_before = held_out_loss(self._model, self._held_out)
        inner = torch.optim.AdamW(self._model.parameters(), lr=LEARNING_RATE)
        self._optimizer = Optimizer(
            inner,
            dht,
            run_id=RUN_ID,
            name=job.name,
            strategy=plan.strategy,
            overlap=plan.overlap,
            total_steps=config.steps,
            checkpoint_dir=job.checkpoint_dir,
            model=self._model,
            scheduler=make_scheduler(inner, config.steps),
            min_peers=job.min_peers,
        )

    def joined(self) -> PeerJoined:
        return PeerJoined(step=self._step, held_out_loss=held_out_loss(self._model, self._held_out))

    def train(self) -> Iterator[PeerProgress]:
        model, optimizer, rows, samples = self._model, self._optimizer, self._training, 0
        step = self._step
        for batch in SwarmDataLoader(EndlessRows(rows), optimizer, batch_size=BATCH_SIZE):
            loss = model.loss(batch.long())
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.publish(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            samples += len(batch)
            if self._step > step:
                self._bytes_sent += optimizer.last_round.bytes_sent if optimizer.last_round else 0
                step = self._step
                yield PeerProgress(step=step, loss=loss.item(), samples=samples)

    def outcome(self) -> PeerOutcome:
        return outcome_of(
            self._model,
            self._held_out,
            self._peer_id,
            self._loss_before,
            bytes_sent=self._bytes_sent,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._optimizer.close()

    @property
    def _step(self) -> int:
        return min(self._optimizer.global_step * self._plan.steps_per_round, self._steps)


@torch.no_grad()
def held_out_loss(model: ByteTransformer, rows: torch.Tensor) -> float:
    return model.loss(rows).item()


def outcome_of(
    model: ByteTransformer,
    held_out: torch.Tensor,
    peer_id: str,
    loss_before: float,
    *,
    bytes_sent: int | None,
) -> PeerOutcome:
    return PeerOutcome(
        peer_id=peer_id,
        digest=model.digest(),
        loss_before=loss_before,
        loss_after=held_out_loss(model, held_out),
        sample=model.generate(b"\n\n", SAMPLE_BYTES).decode(errors="replace"),
        bytes_sent=bytes_sent,
    )


def make_scheduler(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda at: _schedule(at, steps))


def _schedule(step: int, steps: int) -> float:
    warm_up = min((step + 1) / (WARM_UP_FRACTION * steps), 1)
    return warm_up * (1 + math.cos(math.pi * min(step / steps, 1))) / 2
