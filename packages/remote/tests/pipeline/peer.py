"""One process of `test_processes.py`. It takes its address, its stage and a number of its own."""

import itertools
import json
import sys
from pathlib import Path

import torch
from torch import nn

from peergrad.dht import DHT
from peergrad.optim import Synchronous
from peergrad.remote import Pipeline
from peergrad.remote._pipeline._rounds._rounds import PipelineRounds
from peergrad.remote._pipeline._rules import _record


def make_stage():
    torch.manual_seed(0)
    return nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 32), nn.Tanh()).double()


def make_optimizer(module):
    return torch.optim.AdamW(module.parameters(), lr=0.01)


def make_batch(number):
    inputs = torch.randn(4, 32, generator=torch.Generator().manual_seed(number)).double()
    return inputs, inputs.flip(1).tanh()


def say(**fields):
    sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()


def tell_what_counts(numbers):
    """A first stage says it before the commit, since it may be killed right after that."""
    report, next_record = PipelineRounds._report, _record.next_record

    async def tell_report(rounds, attempt, *rest):
        batches = {
            i: numbers[b.micro_batch.inputs[0, 0].item()] for i, b in attempt.batches.items()
        }
        say(plan=attempt.plan.id.hex(), batches={i: batches[i] for i in attempt.counted if batches})
        return await report(rounds, attempt, *rest)

    def tell_record(last, *rest):
        record = next_record(last, *rest)
        say(committed=record.id.hex(), parent=last and last.id.hex(), step=record.history.step)
        return record

    PipelineRounds._report, _record.next_record = tell_report, tell_record


def main(address, stage, number, output):
    def batches():
        for each in itertools.count(int(number) * 10**6):
            batch = make_batch(each)
            numbers[batch[0][0, 0].item()] = each
            yield batch

    tell_what_counts(numbers := {})
    with (
        DHT(address) as dht,
        Pipeline(
            dht,
            run_id="run",
            stages=[make_stage] * 3,
            stage=int(stage),
            loss=nn.functional.mse_loss,
            optimizer=make_optimizer,
            strategy=Synchronous(target_batch_size=32),
        ) as pipeline,
    ):
        source = batches()
        while not pipeline.finished:
            pipeline.step(source)
            if output.exists():
                pipeline.finish()
        if pipeline.stage == 0:
            torch.save(pipeline.gather_state_dict(sequential=True), output)


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
