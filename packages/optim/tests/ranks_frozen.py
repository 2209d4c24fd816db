"""One rank under `torchrun`, whose peer has frozen weights and meets peers of one process."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from conftest import Learner
from peergrad.dht import DHT
from peergrad.optim import Helper, Optimizer, Synchronous
from peergrad.optim._recovery._frozen import FrozenWeights

dist.init_process_group("gloo")
is_first = dist.get_rank() == 0
requests, provide = [], FrozenWeights.provide
FrozenWeights.provide = lambda *args: requests.append(args[1]) or provide(*args)
# A request has a bit for each weight, and the ballast is the first.
ONLY_BALLAST = [b"\x80"]


def build(seed, kind=None):
    """Its `ballast` goes by the seed, and its `common` weight does not."""
    made = Learner(seed, width=5, ballast=1001)
    made.model.common = torch.nn.Parameter(torch.arange(77.0), requires_grad=False)
    if kind == "fsdp":
        fully_shard(made.model, mesh=dist.init_device_mesh("cpu", (2,)))
    made.optimize_with(torch.optim.AdamW)
    return made


def join(stack, made, run_id, wrapper=Optimizer, **options):
    dht = stack.enter_context(DHT(seed_dht.addresses)) if is_first else None
    options |= {"model": made.model, "scheduler": made.scheduler, "run_id": run_id}
    strategy = Synchronous(target_batch_size=4)
    return stack.enter_context(wrapper(made.inner, dht, strategy=strategy, **options))


def load_from_one_process(kind, seed):
    with ExitStack() as stack:
        donor = build(0)
        if is_first:
            donor.train(join(stack, donor, f"{kind} {seed}"), 1)
        ranks = build(seed, kind)
        opt = join(stack, ranks, f"{kind} {seed}", process_group=dist.group.WORLD)
        assert opt.global_step == 1
        ballast = ranks.model.ballast
        assert torch.equal(
            ballast.full_tensor() if kind == "fsdp" else ballast, donor.model.ballast
        )


def serve_one_process(kind, seed):
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        ranks, theirs, run_id = build(0, kind), build(seed), f"{kind} serves {seed}"
        theirs.model[0].bias.data.add_(1)  # Or it would need no snapshot.
        opt = join(stack, ranks, run_id, process_group=dist.group.WORLD, min_peers=2)
        if is_first:
            helper = join(stack, theirs, run_id, Helper)
            helping = thread.submit(lambda: [helper.step() for _ in range(2)])
        ranks.train(opt, 1)
        if is_first:
            helping.result()
            assert torch.equal(theirs.model.ballast, build(0).model.ballast)


with DHT() as seed_dht:
    for kind in "replicated", "fsdp":
        for meet in load_from_one_process, serve_one_process:
            for seed in 0, 1:
                meet(kind, seed)
                assert requests == ONLY_BALLAST * (seed and is_first), (kind, meet, requests)
                requests.clear()
dist.barrier()
# torch aborts if a gloo thread frees a collective's tensors while the interpreter shuts down.
os._exit(0)
