"""One rank under `torchrun`, which takes each strategy through a run under DDP and under FSDP2.

The first rank also runs the peers of one process that the two ranks are compared with. Its
argument says whether they all train on "cpu" or on "cuda".
"""

import copy
import gc
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

import conftest
from conftest import STRATEGIES
from peergrad.averaging import NoContributorsError
from peergrad.dht import DHT
from peergrad.optim import Adaptive, DiLoCo, Optimizer, Synchronous
from peergrad.optim._state._shards import gather, local_part
from peergrad.utils import UsageError

device = sys.argv[1]
if device == "cuda":
    # NCCL lets two ranks share one GPU only if it takes them for two hosts.
    os.environ |= {"NCCL_HOSTID": f"rank-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
    torch.cuda.set_device(0)
dist.init_process_group("nccl" if device == "cuda" else "gloo")
assert_close = partial(torch.testing.assert_close, check_device=False)
is_first = dist.get_rank() == 0
# A target that could move would follow the times, which no twin can repeat.
STRATEGIES["adaptive"] = Synchronous(target_batch_size=Adaptive(reference=32, largest=32))


class Learner(conftest.Learner):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, device=device, **options)


class WithMuon(Learner):
    def optimize_with(self, _):
        parameters = list(self.model.parameters())
        self.inner = [
            torch.optim.Muon(parameters[:1], lr=0.01),
            torch.optim.AdamW(parameters[1:]),
        ]
        self.scheduler = [torch.optim.lr_scheduler.StepLR(each, 2, 0.9) for each in self.inner]


class Run(ExitStack):
    def __init__(self, strategy, learner=Learner, tolerance=1e-5):
        super().__init__()
        self.strategy, self.learner, self.tolerance = strategy, learner, tolerance
        self.seed = self.enter_context(DHT())

    def join(self, learner, run_id, **options):
        dht = self.enter_context(DHT(self.seed.addresses)) if is_first else None
        options |= {"model": learner.model, "scheduler": learner.scheduler, "max_grad_norm": 1}
        opt = Optimizer(learner.inner, dht, run_id=run_id, strategy=self.strategy, **options)
        return self.enter_context(opt)


def assert_same_step(ours, theirs, tolerance):
    assert ours["history"]["samples"] == theirs["history"]["samples"]
    if tolerance and "goodput" in ours["strategy"]:
        contexts = [s["strategy"]["goodput"]["context"] for s in (ours, theirs)]
        noise = ([each[key] for key in ("variance", "square_norm")] for each in contexts)
        assert contexts[0]["observations"]
        assert_close(*noise, rtol=0.01, atol=0)
        ours, theirs = (s | {"strategy": {}} for s in (ours, theirs))
    parts = ([list(s["weights"].values()), s["strategy"]] for s in (ours, theirs))
    assert_close(*parts, rtol=0, atol=tolerance)


def join_and_train_alone(run, ranks):
    """As one process would, given both ranks' batches at once."""
    if is_first:
        founder = run.join(donor := run.learner(0, width=5), "first")
        donor.train(founder, 2)
    opt = run.join(ranks, "first", process_group=dist.group.WORLD)
    joined = copy.deepcopy(opt.state_dict())
    if is_first:
        assert_same_step(joined, founder.state_dict(), tolerance=0)
        founder.close()
    ranks.train(opt, 8)  # Past the steps that `Adaptive` does not measure.
    checkpoint, batches = copy.deepcopy(opt.state_dict()), [None, None]
    dist.all_gather_object(batches, list(itertools.chain(*ranks.batches.values())))
    opt.close()
    if is_first:
        plain = run.join(twin := run.learner(1, width=5), "twin")
        plain.load_state_dict(joined)
        for halves in zip(*batches, strict=True):
            twin.backward(torch.cat(halves))
            plain.step(batch_size=8)
        assert_same_step(checkpoint, plain.state_dict(), tolerance=run.tolerance)
    return checkpoint


def resume_and_take_a_joiner(run, ranks, checkpoint, tolerance=0):
    def join_late():
        opt = run.join(late := run.learner(2, width=5), "second", min_peers=2, overlap=overlap)
        late.train(opt, 11)
        return opt.state_dict()

    overlap = hasattr(run.strategy, "inner_steps")
    opt = run.join(ranks, "second", process_group=dist.group.WORLD, min_peers=2, overlap=overlap)
    opt.load_state_dict(checkpoint)
    with ThreadPoolExecutor(1) as pool:
        joiner = pool.submit(join_late) if is_first else None
        ranks.train(opt, 11)
        ours = opt.state_dict()
        if is_first:
            assert ours["history"] == joiner.result()["history"]
            assert_same_step(ours, joiner.result(), tolerance)


def drop_a_batch_of_one_rank(run, kind):
    """Under `no_sync` the other rank's half of it counts. Under FSDP2 the NaN reaches one shard."""
    ranks = Learner(optimizer=torch.optim.SGD).over_ranks(kind)
    opt = run.join(ranks, "nan", process_group=dist.group.WORLD, batch_size=4)
    inputs = torch.randn(3, 2, 4, 8, generator=torch.Generator().manual_seed(0))
    for index, halves in enumerate(inputs):
        with ranks.model.no_sync() if kind == "ddp" else nullcontext():
            ranks.backward(halves[dist.get_rank()])
        if index == 0 and not is_first:
            local_part(next(ranks.model.parameters()).grad).fill_(torch.nan)
        opt.step()
    plain = Learner(optimizer=torch.optim.SGD)
    plain.backward(torch.cat([*inputs[0, : kind == "ddp"], *inputs[1], *inputs[2]]))
    torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 1)
    plain.inner.step()
    saved = opt.state_dict()
    assert saved["history"]["samples"] == (20 if kind == "ddp" else 16)
    if is_first or kind == "ddp":
        assert_close(saved["weights"], dict(plain.model.state_dict()))


def hold_the_agreed_weights(run, kind):
    ranks = Learner(dist.get_rank()).over_ranks(kind)
    opt = run.join(ranks, "agreed", process_group=dist.group.WORLD, batch_size=4)
    ranks.compute_batch(4, 0)
    opt.step()

    def weights():
        return [gather(each).detach().clone() for each in ranks.model.parameters()]

    own, agreed = weights(), list(checkpoint_of(opt)["weights"].values())
    with opt.agreed_weights():
        assert_close(weights(), agreed, rtol=0, atol=0)
    assert_close(weights(), own, rtol=0, atol=0)
    assert not torch.equal(own[0], agreed[0])


def meet_edits(run, kind):
    """An edit is refused or accepted on all ranks, though only one of them may have made it."""
    ranks, saved = Learner(dist.get_rank()).over_ranks(kind), []
    weight, bias = [local_part(each.data) for each in ranks.model.parameters()][:2]

    def on_step(opt):
        weight.clamp_(-0.1, 0.1)
        saved.append(checkpoint_of(opt)["state_digest"])

    opt = run.join(ranks, "edits", process_group=dist.group.WORLD, on_step=on_step)
    ranks.train(opt, 1)
    assert saved == [checkpoint_of(opt)["state_digest"]]
    if is_first:
        bias.add_(50)
    if is_first or kind == "fsdp":
        with pytest.raises(UsageError, match=r"0\.bias changed outside step"):
            opt.state_dict()
    ranks.train(opt, 2)
    assert checkpoint_of(opt)["weights"]["0.bias"][0] > 49
    assert len(set(gather_objects(saved[-1]))) == 1
    if not is_first:
        bias[0] = torch.nan
    if kind == "ddp":  # The first rank still has the sound weights.
        ranks.train(opt, 3)
        assert len(set(gather_objects(saved[-1]))) == 1
    else:
        with pytest.raises(NoContributorsError, match=r"in 0\.bias, and no other peer"):
            ranks.train(opt, 3)


def checkpoint_of(opt):
    """Under FSDP2 only the first rank gets one."""
    saved = gather_objects(dict(opt.state_dict()))
    return saved[0 if "partial_of_rank" in saved[1] else dist.get_rank()]


def gather_objects(ours):
    dist.all_gather_object(everyones := [None, None], ours)
    return everyones


gc.freeze()  # Each Optimizer has the collector search all other objects.
for kind, (name, strategy) in itertools.product(["ddp", "fsdp"], STRATEGIES.items()):
    with Run(strategy) as run:
        ranks = Learner(10 + dist.get_rank(), width=5).over_ranks(kind)
        resume_and_take_a_joiner(run, ranks, join_and_train_alone(run, ranks))
    if is_first:
        print(kind, name, "passed", flush=True)
# Muon works in bfloat16, so it shows the order of a sum sooner.
for kind, strategy in itertools.product(
    ["ddp", "fsdp"], [STRATEGIES["synchronous"], DiLoCo(inner_steps=2)]
):
    with Run(strategy, WithMuon, tolerance=2e-3) as run:
        ranks = WithMuon(10 + dist.get_rank(), width=5).over_ranks(kind)
        sums_shards = kind == "fsdp" and isinstance(strategy, Synchronous)
        checkpoint = join_and_train_alone(run, ranks)
        resume_and_take_a_joiner(run, ranks, checkpoint, tolerance=1e-3 * sums_shards)
with Run(STRATEGIES["adaptive"]) as run:
    unsynced = Learner(10 + dist.get_rank(), optimizer=torch.optim.SGD).over_ranks("ddp")
    opt = run.join(unsynced, "unsynced", process_group=dist.group.WORLD)
    with unsynced.model.no_sync():
        unsynced.train(opt, 3)
    assert opt.status().noise_scale is None
for kind in "ddp", "fsdp":
    with Run(Synchronous(target_batch_size=16)) as run:
        drop_a_batch_of_one_rank(run, kind)
        meet_edits(run, kind)
    with Run(STRATEGIES["diloco"]) as run:
        hold_the_agreed_weights(run, kind)
dist.barrier()
# torch aborts if a gloo thread frees a collective's tensors while the interpreter shuts down.
os._exit(0)
