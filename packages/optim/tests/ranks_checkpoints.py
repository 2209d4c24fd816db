"""One rank under `torchrun`, which saves and loads checkpoints that leave out a frozen base."""

import copy
import io
import os
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from conftest import Learner
from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous, save_checkpoint
from peergrad.optim._state._shards import local_part
from peergrad.optim._state._tree import digest_of_tree, tensor_bytes
from peergrad.utils import MismatchError, UsageError

dist.init_process_group("gloo")
is_first = dist.get_rank() == 0
# Their shards are uneven, end within a word, are empty, or are not of whole rows.
SHAPES = {"uneven": (101, 333), "odd": (3, 1), "single": (1, 5), "by_columns": (5, 4)}


def build(kind):
    made = Learner(width=5)
    for name, shape in SHAPES.items():
        setattr(made.model, name, torch.nn.Parameter(torch.randn(shape).half(), False))
    if kind == "fsdp":
        mesh, by_columns = dist.init_device_mesh("cpu", (2,)), made.model.by_columns
        fully_shard(made.model, mesh=mesh, shard_placement_fn=lambda p: Shard(int(p is by_columns)))
    elif kind == "ddp":
        made.model = torch.nn.parallel.DistributedDataParallel(made.model)
    made.optimize_with(torch.optim.AdamW)
    return made


def join(made, run_id, group=dist.group.WORLD):
    options = {"model": made.model, "scheduler": made.scheduler, "process_group": group}
    strategy = Synchronous(target_batch_size=8)
    return Optimizer(made.inner, dht, run_id=run_id, strategy=strategy, **options)


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def move_between_one_rank_and_two(kind):
    with join(ranks := build(kind), kind) as opt:
        ranks.train(opt, 2)
        saved = copy.deepcopy(opt.state_dict(save_frozen=False))
    assert list(saved["base"]) == list(SHAPES)
    assert digest_of_tree(opt.state_dict(save_frozen=False)) == digest_of_tree(saved)
    if is_first:
        with join(alone := build(None), f"{kind} alone", group=None) as opt:
            opt.load_state_dict(saved)
            alone.train(opt, 3)
            saved = opt.state_dict(save_frozen=False)
    with join(ranks := build(kind), f"{kind} again") as opt:
        opt.load_state_dict(saved if is_first else None)
        again = opt.state_dict(save_frozen=False)
        assert not is_first or digest_of_tree(again) == digest_of_tree(saved)
        shard = local_part(next(ranks.model.parameters()).data)
        shard[-1] *= 1 if is_first else -1
        with pytest.raises(MismatchError, match="the frozen uneven, which"):
            opt.load_state_dict(again)
        shard[-1] *= 1 if is_first else -1
        ranks.train(opt, 4)


def refuse_what_another_rank_has_saved():
    with join(ranks := build("fsdp"), "partial") as opt:
        ranks.train(opt, 1)
        given = copy.deepcopy(opt.state_dict())
        opt.load_state_dict(through_a_file(given) if is_first else given)
        if not is_first:
            assert (tensor_bytes(given["weights"]), given["history"]["step"]) == (0, 1)
            for save in through_a_file, lambda each: save_checkpoint(each, sys.argv[1]):
                with pytest.raises(UsageError, match=r"state_dict\(\) of rank 1, which lacks"):
                    save(given)
        dist.broadcast_object_list(seconds := [dict(given)], src=1)
        with pytest.raises(UsageError, match=r"state_dict\(\) of rank 1, which lacks"):
            opt.load_state_dict(seconds[0])
        ranks.train(opt, 2)


with DHT() if is_first else nullcontext() as dht:
    move_between_one_rank_and_two("fsdp")
    move_between_one_rank_and_two("ddp")
    refuse_what_another_rank_has_saved()
dist.barrier()
# torch aborts if a gloo thread frees a collective's tensors while the interpreter shuts down.
os._exit(0)
