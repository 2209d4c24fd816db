"""One of three ranks, which fail in each way in turn: ranks_failures.py STORE_FILE RANK.

A rank that has failed lives on, and waits for the others on the user's group. So a rank that is
never told of a failure hangs the program.
"""

import contextlib
import copy
import gc
import itertools
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Optimizer, Synchronous
from peergrad.optim._replica import _rank_channel, _rank_group
from peergrad.optim._replica._rank_channel import RankChannel
from peergrad.optim._replica._rank_group import RankGroup
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._state import _shards
from peergrad.utils import ClosedError, NetworkError, UsageError

RANKS = 3
FINISH = RankGroup.finish
rank = int(sys.argv[2])
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=RANKS)
mesh = dist.init_device_mesh("cpu", (RANKS,))
dht = None if rank else DHT()
run_ids = map(str, itertools.count())


class Peer:
    """Each batch is a global step, which takes 1 from each weight."""

    def __init__(self, kind="plain"):
        self.model = torch.nn.Linear(2, 4, bias=False)
        torch.nn.init.zeros_(self.model.weight)
        if kind == "fsdp":
            fully_shard(self.model, mesh=mesh)
        self.inner = torch.optim.SGD(self.model.parameters(), lr=1)
        self.run_id = next(run_ids)
        self.opt = None

    def join(self, dht=dht, **options):
        defaults = {"strategy": Synchronous(target_batch_size=RANKS), "batch_size": 1}
        defaults |= {"run_id": self.run_id, "process_group": dist.group.WORLD}
        self.opt = Optimizer(self.inner, dht, model=self.model, **defaults | options)
        return self

    def step(self, *arguments, **options):
        self.model.weight.grad = torch.ones_like(self.model.weight)
        self.opt.step(*arguments, **options)

    def make_every_call(self):
        self.join().step()
        self.opt.load_state_dict(copy.deepcopy(self.opt.state_dict()))
        with self.opt.agreed_weights():
            pass
        # Ctrl-C in the last wait of a call reaches the other ranks in their next one.
        with mock.patch.object(RankGroup, "finish", FINISH):
            self.opt.zero_grad()
            self.opt.step()

    def require_whole_step(self):
        saved = self.opt.state_dict()
        if "partial_of_rank" not in saved:
            assert saved["weights"]["weight"].eq(-saved["history"]["step"]).all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.opt is not None:
            self.opt.close()


def of_all_ranks(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return values


def error_of(function):
    try:
        function()
    except (Exception, KeyboardInterrupt) as error:
        return error
    return None


def fail(*_):
    raise MemoryError("injected")


@contextlib.contextmanager
def failing(method, culprit, index, error):
    """The culprit raises instead of that call of the method. It yields whether it has."""
    owner, name = method
    original, calls, raised = getattr(owner, name), itertools.count(), []

    def replacement(*arguments):
        if next(calls) == index and rank == culprit:
            raised.append(True)
            raise error("injected")
        return original(*arguments)

    with mock.patch.object(owner, name, replacement):
        yield raised


def fail_at_each_point(kind, method, error):
    """The ranks take turns to be the one that fails."""
    for index in itertools.count():
        culprit = index % RANKS
        with Peer(kind) as peer:
            with failing(method, culprit, index, error) as raised:
                message = str(error_of(peer.make_every_call))
            if not any(of_all_ranks(raised)):
                assert message == "None"
                assert index > 20
                return
            assert "injected" in message, (index, message)
            assert rank == culprit or f"rank {culprit} raised {error.__name__}" in message
            if all(of_all_ranks(peer.opt is not None)):
                require_one_outcome(peer)


def require_one_outcome(peer):
    """Either all ranks go on, or all refuse. A state that is given is that of a whole step."""
    errors = [error_of(each) for each in (peer.require_whole_step, peer.step)]
    assert all(each is None or isinstance(each, UsageError) for each in errors), errors
    assert len(set(of_all_ranks((errors[1] is None) and peer.opt.global_step))) == 1


def give_up_before_the_others_come():
    if rank == 1:
        with (
            mock.patch.object(RankGroup, "_late_ranks", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            Peer().join()
    dist.barrier()
    if rank != 1:
        with pytest.raises(KeyboardInterrupt, match="rank 1 raised"):
            Peer().join()


def name_the_setting_if_gloo_cannot_connect():
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="missing0"),
        pytest.raises(NetworkError, match="set GLOO_SOCKET_IFNAME"),
    ):
        Peer().join()


def refuse_one_ranks_arguments():
    with pytest.raises(UsageError, match="batch_size must be"):
        Peer().join(batch_size=int(rank != 2))
    with Peer().join() as peer, pytest.raises(UsageError, match="batch_size must be"):
        peer.step(batch_size=int(rank != 2))


def go_on_after_errors_of_all_ranks(kind):
    with Peer(kind).join() as peer:
        with pytest.raises(UsageError, match="not the state_dict"):
            peer.opt.load_state_dict({})
        with pytest.raises(MemoryError):
            peer.step(fail)
        peer.step()
        peer.inner.param_groups[0]["params"].append(torch.zeros(1))
        with pytest.raises(UsageError, match=r"^the inner optimizer's parameter groups cannot"):
            peer.step()
        peer.inner.param_groups[0]["params"].pop()
        peer.step()
        peer.require_whole_step()
        assert peer.opt.global_step == 2


def leave_the_swarm_if_one_inner_optimizer_fails(kind):
    def train_alone():
        with DHT(dht.addresses) as own, other.join(own, process_group=None, run_id=peer.run_id):
            other.step(batch_size=RANKS)
            return other.opt.global_step, len(other.opt.status().peers)

    other = Peer()
    with Peer(kind).join(on_step=lambda _: dist.barrier()) as peer:  # It must not wait for rank 1.
        if rank == 1:
            peer.inner.register_step_pre_hook(fail)
        with pytest.raises((MemoryError, RuntimeError), match="injected"):
            peer.step()
        if rank == 0:
            assert train_alone() == (1, 1)
        with pytest.raises(ClosedError, match=r"left the run.*rank 1 raised MemoryError"):
            peer.step()
        if kind == "fsdp" or rank == 1:
            with pytest.raises(UsageError, match="cut short"):
                peer.opt.state_dict()
        else:
            peer.require_whole_step()
    if kind == "fsdp":
        with pytest.raises(UsageError, match="not of one step"):
            peer.opt.state_dict()


def run_out_of_memory_on_all_ranks():
    """They all fail on one line, and go on only if that has left them all with the same state."""

    def run_out(*_, **options):
        raise torch.OutOfMemoryError("injected")

    with Peer("fsdp").join() as peer:
        for spoilers in [], [1]:
            if rank in spoilers:
                failing = peer.inner.register_step_pre_hook(run_out)
            else:  # Its inner optimizer has yet to begin.
                failing = mock.patch("peergrad.optim._replica._replica._give_gradients", run_out)
            with failing, pytest.raises(torch.OutOfMemoryError):
                peer.step()
            if not spoilers:
                peer.step()
                peer.require_whole_step()
        with pytest.raises(ClosedError, match="left the run"):
            peer.step()
        with pytest.raises(UsageError, match="not of one step"):
            peer.opt.state_dict()


def save_the_shards_after_a_local_step_has_failed():
    with Peer("fsdp").join(strategy=DiLoCo(inner_steps=5)) as peer:
        peer.step()
        if rank == 2:
            peer.inner.register_step_post_hook(fail)
        with pytest.raises((MemoryError, RuntimeError), match="injected"):
            peer.step()
        peer.require_whole_step()
    peer.require_whole_step()


def interrupt_one_rank_while_the_first_waits_for_peers(culprit):
    def interrupt_once_waiting(self, action, payload=b""):
        payloads = exchange(self, action, payload)
        if rank == culprit and b"waiting" in payloads[0]:
            signal.raise_signal(signal.SIGINT)
        return payloads

    exchange = RankChannel.exchange
    with Peer().join(min_peers=2) as peer, ThreadPoolExecutor(1) as pool:
        with (
            mock.patch.object(RankChannel, "exchange", interrupt_once_waiting),
            pytest.raises(KeyboardInterrupt),
        ):
            peer.step()
        other = Peer()
        with contextlib.nullcontext() if rank else DHT(dht.addresses) as own:
            if rank == 0:
                options = {"process_group": None, "run_id": peer.run_id, "min_peers": 2}
                joined = pool.submit(lambda: other.join(own, **options).step())
            peer.opt.zero_grad()
            peer.opt.step()
            assert peer.opt.global_step == 1
            if rank == 0:
                joined.result()


def refuse_different_calls():
    with Peer("fsdp").join() as peer:
        with pytest.raises(UsageError, match=r"rank 0 called step\(\), and rank 2 state_dict\(\)"):
            peer.opt.state_dict() if rank == 2 else peer.step()
        peer.require_whole_step()


def notice_a_rank_that_leaves():
    for culprit in 0, 2:
        with Peer().join() as peer:
            if rank == culprit:
                peer.opt.close()
            else:
                with pytest.raises(ClosedError, match=f"rank {culprit} has closed"):
                    peer.step()
            dist.barrier()
        with Peer().join() as peer:
            if rank == culprit:
                peer.opt = None
                gc.collect()
            else:
                with pytest.raises(ClosedError, match=f"rank {culprit} has .* dropped"):
                    peer.step()
            dist.barrier()
    with contextlib.nullcontext() if rank else DHT() as own:
        peer = Peer().join(own)
    with peer, pytest.raises(ClosedError, match="is closed"):
        peer.step()


def tell_ranks_that_are_late():
    """The first rank does not wait for the last, which learns the cause after the culprit left."""
    with mock.patch.object(_rank_channel, "LINGER_SECONDS", 0.01), Peer().join() as peer:
        if rank < 2:
            with pytest.raises(UsageError, match="batch_size must be"):
                peer.step(batch_size=1 - rank)
            dist.barrier(early_ranks)
            peer.opt.close()
        dist.barrier()
        if rank == 2:
            with pytest.raises(UsageError, match="rank 1 raised UsageError: batch_size must be"):
                peer.step()


def name_a_slow_rank():
    class Release(logging.Handler):
        def emit(self, record):
            if "for rank 2;" in record.getMessage() and not warned:
                warned.append(True)
                dist.barrier()

    warned, logger = [], logging.getLogger("peergrad.optim")
    with (
        Peer().join() as peer,
        mock.patch.multiple(_rank_group, FIRST_WARNING_SECONDS=0, WARNING_SECONDS=0),
        mock.patch.object(logger, "handlers", [] if rank == 2 else [Release()]),
    ):
        if rank == 2:
            dist.barrier()
        peer.step()
        assert peer.opt.global_step == 1


def refuse_uneven_inputs():
    peer = Peer()
    wrapper = torch.nn.parallel.DistributedDataParallel(peer.model)
    with peer.join():
        with pytest.raises(UsageError, match=r"under DDP's join\(\)"), wrapper.join():
            peer.step()
        peer.step()
        assert peer.opt.global_step == 1


def call_back_from_inside_a_step(kind):
    seen = []

    def call_back(*_):
        if kind == "fsdp" or rank == 1:
            with peer.opt.agreed_weights():
                peer.opt.publish(value=1)
                seen.append(peer.opt.status().step)

    with Peer(kind).join() as peer:
        peer.inner.register_step_pre_hook(call_back)
        peer.step()
        peer.step()
    assert seen == ([0, 1] if kind == "fsdp" or rank == 1 else [])


def leave_no_threads():
    """The kernel may count the last group's three threads for a moment after they were joined."""
    process, kept = psutil.Process(), []
    before = process.num_threads()
    for _ in range(5):
        with Peer().join() as peer:
            kept.append((peer, error_of(lambda: peer.step(fail if rank == 1 else list))))
    assert all(error is not None for _, error in kept)
    assert process.num_threads() - before <= 3 or rank == 0  # Its node starts worker threads.


def split_and_gather_as_torch_does():
    grid = dist.init_device_mesh("cpu", (RANKS, 1))
    layouts = [[Shard(0), Replicate()], [Replicate(), Shard(0)], [Shard(1), Shard(1)]]
    ranks = Ranks(dist.group.WORLD)
    with ranks.call("test"):
        for placements, rows in itertools.product(layouts, [1, 4, 6]):
            whole = torch.arange(rows * 5.0).reshape(rows, 5)
            theirs = distribute_tensor(whole, grid, placements)
            assert torch.equal(_shards.spread_like(theirs, whole).to_local(), theirs.to_local())
            assert torch.equal(_shards.gather(theirs), whole)
            assert _shards.sums_by_place([theirs, theirs]) == [2 * whole.sum()]
            assert _shards.sums_of_each([theirs, 2 * theirs]) == [whole.sum(), 2 * whole.sum()]
            assert _shards.norm_over_shards([theirs]) == pytest.approx(whole.norm().item())
        assert ranks.add_up(range(1000)) == list(range(0, RANKS * 1000, RANKS))
    ranks.close()


def name_a_rank_that_is_killed():
    with Peer().join() as peer, mock.patch.object(_rank_group, "ROLL_CALL_SECONDS", 60):
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ClosedError, match=r"^rank 1 has exited"):
            peer.step()


early_ranks = dist.new_group([0, 1])
gc.freeze()  # Each Optimizer has the collector search all other objects.
leave_no_threads()
split_and_gather_as_torch_does()
give_up_before_the_others_come()
name_the_setting_if_gloo_cannot_connect()
run_out_of_memory_on_all_ranks()
refuse_one_ranks_arguments()
refuse_different_calls()
refuse_uneven_inputs()
notice_a_rank_that_leaves()
tell_ranks_that_are_late()
name_a_slow_rank()
save_the_shards_after_a_local_step_has_failed()
for culprit in 0, 1:
    interrupt_one_rank_while_the_first_waits_for_peers(culprit)
for kind in "plain", "fsdp":
    go_on_after_errors_of_all_ranks(kind)
    leave_the_swarm_if_one_inner_optimizer_fails(kind)
    call_back_from_inside_a_step(kind)
fail_at_each_point("fsdp", (RankChannel, "exchange"), MemoryError)
fail_at_each_point("plain", (RankGroup, "finish"), KeyboardInterrupt)
name_a_rank_that_is_killed()
