"""What one peer of the demo does: an ordinary training loop."""

import math
from collections.abc import Callable

import torch

from peergrad.demo._messages import Job, Outcome, Progress
from peergrad.demo._model import CONTEXT, ByteTransformer
from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous

BATCH_SIZE = 8
LEARNING_RATE = 3e-3
WARM_UP_FRACTION = 0.05
HELD_OUT_FRACTION = 0.1
HELD_OUT_ROWS = 256
SAMPLE_BYTES = 300


def train(job: Job, dht: DHT, text: bytearray, report: Callable[[Progress], None]) -> Outcome:
    torch.manual_seed(job.index)  # Each peer draws its own weights, and its own batches.
    data = torch.frombuffer(text, dtype=torch.uint8)
    split = int(len(data) * (1 - HELD_OUT_FRACTION))
    training, held_out = (part.unfold(0, CONTEXT + 1, 1) for part in (data[:split], data[split:]))
    held_out = held_out[
        torch.linspace(0, len(held_out) - 1, HELD_OUT_ROWS, dtype=torch.float64).long()
    ].long()

    model = ByteTransformer()
    inner = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    with Optimizer(
        inner,
        dht,
        run_id="demo",
        strategy=Synchronous(target_batch_size=BATCH_SIZE * job.peers),
        batch_size=BATCH_SIZE,
        model=model,
        scheduler=torch.optim.lr_scheduler.LambdaLR(inner, lambda step: _schedule(step, job.steps)),
        min_peers=job.peers,
    ) as optimizer:
        loss_before, samples = _evaluate(model, held_out), 0
        while (step := optimizer.global_step) < job.steps:
            loss = model.loss(training[torch.randint(len(training), (BATCH_SIZE,))].long())
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            samples += BATCH_SIZE
            if optimizer.global_step > step:
                report(
                    Progress(
                        index=job.index,
                        step=optimizer.global_step,
                        loss=loss.item(),
                        samples=samples,
                    )
                )

    return Outcome(
        peer_id=str(dht.peer_id),
        digest=model.digest(),
        loss_before=loss_before,
        loss_after=_evaluate(model, held_out),
        sample=model.generate(b"\n\n", SAMPLE_BYTES).decode(errors="replace"),
    )


def _schedule(step: int, steps: int) -> float:
    warm_up = min((step + 1) / (WARM_UP_FRACTION * steps), 1)
    return warm_up * (1 + math.cos(math.pi * step / steps)) / 2


@torch.no_grad()
def _evaluate(model: ByteTransformer, rows: torch.Tensor) -> float:
    return model.loss(rows).item()
