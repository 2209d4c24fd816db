"""One rank under `torchrun`, which trains whole runs on dealt data, with an EMA and a restart."""

import copy
import gc
import itertools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from conftest import Tally
from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Optimizer, SwarmDataLoader, Synchronous, load_checkpoint
from peergrad.optim._state._shards import gather
from peergrad.utils import MismatchError

dist.init_process_group("gloo")
gc.freeze()  # Each Optimizer has the collector search all other objects.
LENGTH, EPOCHS = 27, 2  # The last batch of an epoch has three samples, for two ranks.


class Shards:
    num_shards = 3

    def shard(self, num_shards, index):
        return [range(11), range(11, 12), range(12, LENGTH)][index]


def build(kind):
    tally = Tally(EPOCHS, LENGTH)
    if kind == "fsdp":
        return tally, fully_shard(tally, mesh=dist.init_device_mesh("cpu", (2,)))
    return tally, torch.nn.parallel.DistributedDataParallel(tally)


def train(kind, run_id, dataset, *, stop=None, ends=False, **options):
    (tally, model), (ema, _) = build(kind), build(kind)

    def on_step(_):
        ema.first.lerp_(tally.first, 0.5)

    options |= {"run_id": run_id, "checkpoint_dir": Path(sys.argv[1], run_id), "on_step": on_step}
    options |= {"model": model, "shared_state": {"ema": ema}, "process_group": dist.group.WORLD}
    with Optimizer(torch.optim.SGD(model.parameters(), lr=1), dht, **options) as opt:
        loader = SwarmDataLoader(dataset, opt, batch_size=2, epochs=EPOCHS)
        for batch in itertools.islice(loader, stop):
            model(loader.epoch, batch).backward()
            opt.step()
            opt.zero_grad()
        if ends:
            opt.finish()
        assert opt.finished == (ends or stop is None)
        samples = opt.status().total_samples
    whole = Tally(EPOCHS, LENGTH)
    whole.load_state_dict({n: gather(p.detach()) for n, p in tally.named_parameters()})
    return whole, copy.deepcopy(gather(ema.first.detach())), samples, opt.global_step


def resume_in_mid_epoch(kind, run_id, dataset, **options):
    _, ema, _, step = train(kind, run_id, dataset, stop=10, **options)
    _, resumed_ema, _, resumed_step = train(kind, run_id, dataset, stop=0, **options)
    assert resumed_step == step > 0
    assert torch.equal(resumed_ema, ema)
    whole, ema, samples, step = train(kind, run_id, dataset, **options)
    whole.assert_each_once(samples)
    dist.barrier()
    saved = load_checkpoint(Path(sys.argv[1], run_id))
    assert (saved["history"]["step"], saved["stage"]) == (step, 1)
    assert torch.equal(saved["shared_state"]["ema"]["first"], ema)


dht = DHT() if dist.get_rank() == 0 else None
STRATEGIES = Synchronous(target_batch_size=12), DiLoCo(inner_steps=3)
cases = itertools.product(["ddp", "fsdp"], STRATEGIES, [False, True], [range(LENGTH), Shards()])
for number, (kind, strategy, overlap, dataset) in enumerate(cases):
    resume_in_mid_epoch(kind, f"run {number}", dataset, strategy=strategy, overlap=overlap)
    train(kind, f"ended {number}", dataset, stop=4, ends=True, strategy=strategy, overlap=overlap)

# With one step for the whole run, each sample's weight in the mean can be read off.
whole, *_ = train("ddp", "one step", range(LENGTH), strategy=Synchronous(target_batch_size=999))
torch.testing.assert_close(whole.first.data, torch.full([LENGTH * EPOCHS], 1 / LENGTH / EPOCHS))
with pytest.raises(MismatchError, match="the ranks differ in the dataset"):
    train("ddp", "unlike", range(LENGTH - dist.get_rank()), strategy=STRATEGIES[0])
print("passed", flush=True)
os._exit(0)
