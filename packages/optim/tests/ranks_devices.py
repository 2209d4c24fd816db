"""One of two ranks under `torchrun`, on the stand-in device. It counts what moves and what is held.

Their mesh stands in for one of NCCL, so no collective of theirs may have a tensor of the CPU.
FSDP2 itself cannot run there, so the weights are sharded as it would, and are given gradients.
"""

import itertools
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

sys.path.append(str(Path(__file__).parents[3]))

from peergrad.averaging import move
from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Optimizer, Synchronous
from peergrad.optim._api._lockstep import Lockstep
from peergrad.optim._replica._rank_group import RankGroup
from peergrad.optim._state import _pieces
from peergrad.optim._state._shards import local_part, norm_over_shards, sums_by_place
from peergrad.optim._state._tree import digest_of_tree, tensors_in
from peergrad.utils import ClosedError
from tools.devices import BusMeter, standin

device = standin.install()
dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = DeviceMesh.from_group(dist.group.WORLD, standin.NAME)
seed = None if rank else DHT()
run_ids = map(str, itertools.count())
LARGE, SMALL = [(127, 256)] * 8 + [(127,)], [(63, 64)] * 4
MODEL_BYTES = 4 * sum(torch.Size(each).numel() for each in LARGE)
_pieces.PIECE_BYTES = 2**17
INT4 = Synchronous(target_batch_size=2, codec="int4"), DiLoCo(inner_steps=1, codec="int4")


class Meter(BusMeter):
    """It also follows the host's tensors, and our own group's collectives and their bytes."""

    def __init__(self):
        super().__init__()
        self.held = self.most_held = self.collectives = self.shared = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # We then see what it does with its shard.
        if FakeTensor in types or (kwargs or {}).get("device") == torch.device("meta"):
            return op(*args, **(kwargs or {}))
        # Only `all_gather_object` uses this one, and torch gives it the device of the backend.
        if "c10d" in op.namespace and op is not torch.ops.c10d.allgather_.default:
            assert not any(each.is_cpu for each in tensors_in(args)), op
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op is torch.ops.aten.empty.memory_format and type(result) is torch.Tensor:
            self._hold(result.nbytes * result.is_cpu)
            weakref.finalize(result.untyped_storage(), self._hold, -result.nbytes * result.is_cpu)
        return result

    def _hold(self, nbytes):
        self.held += nbytes
        self.most_held = max(self.most_held, self.held)


@contextmanager
def measuring():
    def start(group, collective, result=None):
        meter.collectives += 1
        meter.shared += 0 if result else collective.args[0].nbytes
        original(group, collective, result)

    def copy(target, source, *rest):
        """The node's threads copy the payloads out, and the meter sees only ours."""
        if threading.current_thread() is not threading.main_thread():
            meter._count(target, source, is_queued=True)
        return original_copy(target, source, *rest)

    meter, original, original_copy = Meter(), RankGroup.start, standin._copy
    with (
        meter,
        mock.patch.object(RankGroup, "start", start),
        mock.patch.object(standin, "_copy", copy),
    ):
        yield meter


class Peer(ExitStack):
    """Every kind has the same mean gradients, and "alone" is one process on the CPU."""

    def __init__(self, kind, strategy, run_id=None, shapes=LARGE, seed=0):
        super().__init__()
        self.kind, self.shapes, self.strategy = kind, shapes, strategy
        self.run_id, self.generator = run_id or next(run_ids), torch.Generator().manual_seed(seed)
        self.model = torch.nn.ParameterList(map(self.place, self.draw()))
        self.model.base = torch.nn.Parameter(self.place(torch.ones(4, 4)), requires_grad=False)
        self.model.register_buffer("count", torch.tensor(rank))  # The ranks begin unlike.
        self.inner = torch.optim.SGD(self.model.parameters(), lr=0.25, momentum=0.5)

    def draw(self):
        """They have so few bits that sums are exact."""
        return [torch.randint(-99, 99, each, generator=self.generator) / 64 for each in self.shapes]

    def place(self, whole):
        if self.kind not in ("sharded", "offloaded"):
            return whole if self.kind == "alone" else move(whole, device)
        layout = {"shape": whole.shape, "stride": whole.stride()}
        spread = DTensor.from_local(whole.chunk(2)[rank].to(device), mesh, [Shard(0)], **layout)
        return spread.to("cpu") if self.kind == "offloaded" else spread

    def join(self, **options):
        is_alone = self.kind == "alone"
        dht = None if rank else self.enter_context(DHT(seed.addresses))
        options |= {"model": self.model, "run_id": self.run_id, "strategy": self.strategy}
        options |= {"process_group": None if is_alone else dist.group.WORLD}
        self.opt = self.enter_context(
            Optimizer(self.inner, dht, batch_size=1 + is_alone, **options)
        )
        return self

    def backward(self):
        for parameter, gradient in zip(self.model, self.draw(), strict=True):
            parameter.grad = self.place(gradient + (rank - 0.5) * (self.kind == "unsynced"))
        return self.opt

    def train(self, until):
        while self.opt.global_step < until:
            self.backward().step()
        return self

    def digest(self):
        return self.opt.state_dict().get("state_digest")


def take_int4_steps(strategy, kinds):
    run_id = next(run_ids)
    if rank == 0:
        with Peer("alone", strategy, run_id).join() as twin:
            expected = twin.train(2).opt.state_dict()
    for kind in kinds:
        with Peer(kind, strategy).join() as peer:
            opt = peer.train(1).backward()
            with measuring() as meter:
                opt.step()
            saved = opt.state_dict()
        if rank == 0:
            parts = ([each["weights"], each["strategy"]] for each in (saved, expected))
            torch.testing.assert_close(*parts, rtol=0, atol=0, check_device=False)
        if kind in ("synced", "sharded"):
            assert 0.1 < meter.to_device / MODEL_BYTES < 0.2
            assert max(meter.to_host, meter.shared) < 0.2 * MODEL_BYTES
            assert rank == 0 or meter.to_host < 0.01 * MODEL_BYTES
        assert rank == 0 or meter.most_held < 0.4 * MODEL_BYTES
        errors = opt._local._contributor._carry_over._errors.values()
        kept = sum(local_part(t).nbytes for each in errors for t in each.tensors.values())
        share = 0.5 if kind in ("sharded", "offloaded") else 1 - rank
        assert kept / MODEL_BYTES == pytest.approx(share, abs=0.01)


def average_unlike_local_steps():
    weights = []
    for kind in ["unsynced"] if rank else ["unsynced", "alone"]:
        with Peer(kind, DiLoCo(inner_steps=1), kind, SMALL).join() as peer:
            weights.append(peer.train(1).opt.state_dict()["weights"])
    torch.testing.assert_close(weights[0], weights[-1], rtol=0, atol=0, check_device=False)


def offload_only_some_shards():
    """FSDP2 takes a policy for each module."""
    wholes = Peer("alone", None, shapes=SMALL[:2]).draw()
    kinds = (Peer(kind, None, shapes=SMALL) for kind in ("sharded", "offloaded"))
    shards = [peer.place(whole) for peer, whole in zip(kinds, wholes, strict=True)]
    assert norm_over_shards(shards) == pytest.approx(torch.stack(wholes).norm())
    assert sum(map(float, sums_by_place(shards))) == torch.stack(wholes).sum()


def count_collectives(kind, strategy, shapes, steps=0):
    """Its wait for the swarm would add any number of them."""
    with Peer(kind, strategy, shapes=shapes).join() as peer, mock.patch.object(Lockstep, "tell"):
        opt = peer.train(steps).backward()
        with measuring() as meter:
            opt.step()
    return meter.collectives


def join_and_serve(kind):
    """The ranks load a snapshot, serve one, take a lossless round, and load a save."""

    def join_late():
        with Peer("alone", strategy, peer.run_id, seed=2).join(min_peers=2) as late:
            return late.train(2).digest()

    strategy = Synchronous(target_batch_size=2)
    with Peer(kind, strategy, seed=1) as peer, ThreadPoolExecutor(1) as pool:
        with Peer("alone", strategy, peer.run_id) as donor:
            if rank == 0:
                donor.join().train(1)
            with measuring() as joining:
                peer.join(min_peers=2)
        late, opt = None if rank else pool.submit(join_late), peer.backward()
        with measuring() as serving:
            opt.step()
            saved = opt.state_dict()
            opt.load_state_dict(saved)
        assert opt.global_step == 2
        assert peer.digest() == (late.result() if late else saved.get("state_digest"))
    with measuring():
        assert peer.digest() == saved.get("state_digest")
    if rank and kind != "offloaded":
        assert joining.most_held < 0.4 * MODEL_BYTES
        assert serving.most_held < (0.4 + (kind == "synced")) * MODEL_BYTES


def run_out_of_memory(strategy, method, *, step, room=1):
    """The second rank has `room` for so many tensors, and else runs out as its step ends."""

    def limited(*arguments):
        with mock.patch.object(standin.Memory, "limit", standin.Memory.used + room * 2**14):
            return original(*arguments)

    def shared_state():
        saved = opt.state_dict()
        moments = [] if isinstance(strategy, DiLoCo) and step else saved["optimizer"]
        return digest_of_tree([saved["history"], saved["weights"], saved["strategy"], moments])

    with Peer("sharded", strategy, shapes=SMALL).join() as peer:
        opt = peer.train(step).backward()
        before, original = shared_state(), getattr(opt._local, method)
        if rank:
            setattr(opt._local, method, limited)
            if isinstance(strategy, Synchronous):
                peer.inner.register_step_post_hook(lambda *_: standin.Memory(2**30))
        with pytest.raises(torch.OutOfMemoryError, match="^the stand-in" if rank else "^rank 1"):
            opt.step()
        assert shared_state() == before
        with pytest.raises(ClosedError, match="left the run"):
            opt.step()


# The stand-in would run a deferred collective twice.
with standin.having(defers=False):
    assert count_collectives("synced", Synchronous(target_batch_size=99), SMALL) == 3
    for kind in "unsynced", "sharded":
        assert len({count_collectives(kind, INT4[0], [(2, 2)] * n, steps=1) for n in (1, 6)}) == 1
    average_unlike_local_steps()
    offload_only_some_shards()
    take_int4_steps(INT4[0], ["unsynced", "sharded"])
    take_int4_steps(INT4[1], ["synced", "sharded", "offloaded"])
    for kind in "synced", "sharded", "offloaded":
        join_and_serve(kind)
    run_out_of_memory(INT4[0], "assist", step=1)
    run_out_of_memory(INT4[0], "apply", step=1)
    run_out_of_memory(INT4[0], "apply", step=1, room=7)
    run_out_of_memory(INT4[1], "add_batch", step=0)
    run_out_of_memory(INT4[1], "apply", step=1, room=2)
print("passed", flush=True)
dist.barrier()
# torch aborts if a gloo thread frees a collective's tensors while the interpreter shuts down.
os._exit(0)
