"""One rank of a peer under `torchrun`: ranks_peer.py SEED_ADDRESS {ddp,fsdp} FOLDER.

It joins a run, trains with a peer of one process, and then alone while another joins from it.
"""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from conftest import Learner
from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous
from peergrad.utils import MismatchError, UsageError

address, kind, folder = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
learner = Learner(seed=10 + rank, width=5).over_ranks(kind)


def join(dht, target=24, **options):
    options |= {"model": learner.model, "scheduler": learner.scheduler, "min_peers": 2}
    strategy = Synchronous(target_batch_size=target)
    return Optimizer(learner.inner, dht, run_id="run", strategy=strategy, **options)


with contextlib.nullcontext() if rank else DHT(address) as dht:
    with pytest.raises(UsageError, match="pass process_group="):
        join(dht)
    with pytest.raises(MismatchError, match="target_batch_size=25"):
        join(dht, target=25, process_group=dist.group.WORLD)
    with join(dht, process_group=dist.group.WORLD) as opt:
        joined_at = opt.global_step
        learner.train(opt, 8)
        checkpoint = opt.state_dict()
        report = {
            "joined_at": joined_at,
            "batches": dict(learner.batches),
            "checkpoint": dict(checkpoint),
            "samples": sorted(opt.last_round.weights.values()),
            "step": opt.status().step,
        }
        torch.save(report, Path(folder, f"{rank}.pt"))
        with pytest.raises(UsageError, match="not the state_dict"):
            opt.load_state_dict({})
        opt.load_state_dict(checkpoint if rank == 0 else None)
        assert opt.state_dict().get("state_digest") == checkpoint.get("state_digest")
dist.barrier()
# torch aborts if a gloo thread frees a collective's tensors while the interpreter shuts down.
os._exit(0)
