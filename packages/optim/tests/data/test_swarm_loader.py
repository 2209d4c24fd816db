"""`SwarmDataLoader` itself, on real peers. runs/test_each_sample_once.py has the faults."""

import itertools
import math
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import ChainDataset

from peergrad.dht import DHT
from peergrad.optim import Adaptive, DiLoCo, LocalSGD, Optimizer, SwarmDataLoader, Synchronous
from peergrad.optim._local._contributor import Contributor
from peergrad.optim._state._tree import size_of_tree
from peergrad.utils import MismatchError, UsageError

WORKERS = pytest.param({"num_workers": 2}, marks=pytest.mark.large, id="workers")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class Shards:
    def __init__(self, sizes):
        self.ends, self.num_shards, self.opened = [0, *itertools.accumulate(sizes)], len(sizes), []

    def shard(self, num_shards, index):
        self.opened.append(index)
        return range(self.ends[index], self.ends[index + 1])


@pytest.fixture
def peer(wrap, tally):
    def peer(length=30, epochs=2, target=12, **options):
        model = tally(epochs, length)
        inner = torch.optim.SGD(model.parameters(), lr=1)
        opt = wrap(SimpleNamespace(model=model, inner=inner, scheduler=None), target, **options)
        return SimpleNamespace(model=model, opt=opt, epochs=epochs, batches=[])

    return peer


def load(peer, dataset=None, **options):
    dataset = range(peer.model.length) if dataset is None else dataset
    return SwarmDataLoader(dataset, peer.opt, **{"batch_size": 4, "epochs": peer.epochs} | options)


def train(peer, loader, *, every=1, stop=None, scaler=None, spoil=lambda batch: 1):
    for count, batch in enumerate(itertools.islice(loader, stop), start=1):
        peer.batches.append((loader.epoch, batch.tolist()))
        loss = peer.model(loader.epoch, batch) * spoil(batch)
        (scaler.scale(loss) if scaler else loss).backward()
        if count % every == 0:
            (scaler.step(peer.opt), scaler.update()) if scaler else peer.opt.step()
            peer.opt.zero_grad()


def assert_each_once(peer, but=()):
    assert peer.opt.finished
    peer.model.assert_each_once(peer.opt.status().total_samples, but)


def together(*jobs):
    pool = ThreadPoolExecutor(len(jobs))
    futures = [pool.submit(each) for each in jobs]
    pool.shutdown(wait=False)  # If one fails, closing the peers ends the others' waits.
    return [each.result(60) for each in futures]


@pytest.mark.parametrize("options", [{}, WORKERS])
def test_one_peer_has_the_batches_of_a_shuffling_loader(peer, options):
    loader = load(alone := peer(), **options)
    assert (len(loader), loader.epoch) == (8, 0)
    train(alone, loader)
    sizes = [(epoch, len(batch)) for epoch, batch in alone.batches]
    assert sizes == [(epoch, size) for epoch in (0, 1) for size in [4] * 7 + [2]]
    assert alone.batches[0][1] not in (alone.batches[8][1], [0, 1, 2, 3])
    assert_each_once(alone)
    assert (loader.epoch, list(loader), alone.opt.global_step) == (2, [], 5)


@pytest.mark.large_after_first
@pytest.mark.usefixtures("unforked_workers")
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("strategy", [Synchronous(target_batch_size=24), DiLoCo(inner_steps=3)])
@pytest.mark.parametrize("options", [{}, WORKERS])
def test_peers_share_the_epochs_and_end_together(peer, strategy, overlap, options):
    peers = [peer(203, strategy=strategy, overlap=overlap, min_peers=2) for _ in range(2)]
    loaders = [load(p, batch_size=size, **options) for p, size in zip(peers, (4, 7), strict=True)]
    together(*map(partial, [train] * 2, peers, loaders))
    for each in peers:
        assert each.batches
        assert_each_once(each)
    assert torch.equal(peers[0].model.first, peers[1].model.first)


@pytest.mark.usefixtures("unforked_workers")
@pytest.mark.parametrize("options", [{}, WORKERS])
@pytest.mark.parametrize("count", [1, 2])
def test_a_stream_is_dealt_by_the_shard(peer, count, options):
    sizes = [9, 0, 40, 8, 1, 25, 17]
    peers, streams = (
        [peer(100, min_peers=count) for _ in range(count)],
        [Shards(sizes), Shards(sizes)],
    )
    together(
        *(partial(train, p, load(p, s, **options)) for p, s in zip(peers, streams, strict=False))
    )
    assert_each_once(peers[0])
    if not options:
        assert Counter(streams[0].opened + streams[1].opened) == dict.fromkeys(range(7), 2)
    with pytest.raises(TypeError, match="no length"):
        len(load(peers[0], streams[0]))


@pytest.mark.large
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_stream", [False, True])
def test_it_takes_hugging_faces_datasets(peer, is_stream, workers):
    import datasets  # Slow to import.

    data = datasets.Dataset.from_dict({"id": range(30)})
    data = (data.to_iterable_dataset(num_shards=4) if is_stream else data).with_format("torch")
    loader = load(alone := peer(), data, num_workers=workers)
    for batch in loader:
        alone.model(loader.epoch, batch["id"]).backward()
        alone.opt.step()
        alone.opt.zero_grad()
    assert_each_once(alone)


@pytest.mark.parametrize("dataset", [range(30), Shards([14, 16])], ids=["indices", "stream"])
def test_it_resumes_in_mid_epoch_with_what_had_not_counted(peer, tmp_path, dataset):
    first = peer(checkpoint_dir=tmp_path)
    train(first, load(first, dataset), stop=7)
    first.opt.close()
    second = peer(checkpoint_dir=tmp_path)
    train(second, load(second, dataset))
    assert_each_once(second)
    assert first.batches[-1] in second.batches


def test_more_epochs_take_a_finished_run_further(peer, tmp_path):
    first = peer(checkpoint_dir=tmp_path)
    train(first, load(first, epochs=1))
    first.opt.close()
    second = peer(checkpoint_dir=tmp_path)
    assert (list(load(second, epochs=1)), second.opt.finished) == ([], True)
    train(second, load(second))
    assert_each_once(second)


def test_with_total_steps_it_has_as_many_epochs_as_those_take(peer):
    train(alone := peer(6, epochs=20, total_steps=5), load(alone, epochs=None))
    assert (alone.opt.global_step, alone.batches[-1][0]) == (5, 9)
    train(once := peer(epochs=1, run_id="other"), load(once, epochs=None))
    assert_each_once(once)


@pytest.mark.parametrize("every", [2, 3, 16])
def test_a_loop_may_accumulate_several_batches_for_each_step(peer, every):
    train(alone := peer(101), load(alone), every=every)
    assert_each_once(alone)


@pytest.mark.parametrize("every", [1, 3])
def test_batches_that_overflow_under_a_scaler_are_dealt_again(peer, every):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**120, backoff_factor=2.0**-8)
    train(alone := peer(), load(alone), every=every, scaler=scaler, spoil=lambda _: 2.0**20)
    assert_each_once(alone)
    assert len(alone.batches) > 16
    assert alone.model.first.max() <= 3 * 2**20


@pytest.mark.parametrize("strategy", [Synchronous(target_batch_size=6), DiLoCo(inner_steps=3)])
def test_a_sample_that_never_gives_a_gradient_is_tried_four_times(peer, strategy, caplog):
    loader = load(alone := peer(epochs=1, strategy=strategy), batch_size=1)
    train(alone, loader, spoil=lambda batch: math.nan if batch == 17 else 1)
    assert alone.batches.count((0, [17])) == 4
    assert_each_once(alone, but=[(0, 17)])
    assert loader.skipped == [(0, 17)]
    assert "1 samples are skipped" in caplog.text
    assert "(0, 17)" in caplog.text


def test_a_batch_that_fails_to_load_raises_and_is_dealt_again(peer):
    faults = [OSError("the disk is busy")]

    def collate(batch):
        if 17 in batch and faults:
            raise faults.pop()
        return torch.tensor(batch)

    loader = load(alone := peer(), collate_fn=collate)
    with pytest.raises(OSError, match="busy"):
        train(alone, loader)
    train(alone, loader)
    assert_each_once(alone)


@pytest.mark.parametrize("every", [4, 16])
def test_a_loop_may_accumulate_under_a_scaler(peer, every):
    train(alone := peer(101), load(alone), every=every, scaler=torch.amp.GradScaler("cpu"))
    assert_each_once(alone)


@pytest.mark.parametrize("steps", [0, 4])
def test_a_loop_that_does_not_step_is_refused_and_costs_no_sample(peer, steps):
    loader = load(alone := peer())
    train(alone, loader, stop=steps)
    with pytest.raises(UsageError, match=r"must call opt\.step\(\)"):
        list(loader)
    train(alone, loader)
    assert_each_once(alone)


def test_a_batch_that_a_loop_has_only_looked_at_is_dealt_again(peer):
    first = next(iter(loader := load(alone := peer())))
    train(alone, loader)
    assert alone.batches[0] == (0, first.tolist())
    assert_each_once(alone)


@pytest.mark.parametrize("options", [{}, WORKERS])
def test_a_new_loop_takes_over_what_an_earlier_one_has_read_ahead(peer, options):
    next(earlier := iter(load(alone := peer(), **options)))
    train(alone, load(alone))
    assert_each_once(alone)
    with pytest.raises(UsageError, match="out of date"):
        next(earlier)


@pytest.mark.parametrize("strategy", [Synchronous(target_batch_size=12), LocalSGD(inner_steps=3)])
@pytest.mark.parametrize("method", ["_take_work", "complete"])
def test_an_interrupted_call_of_a_round_counts_no_sample_twice(peer, monkeypatch, strategy, method):
    def interrupt(*arguments, **options):
        original(*arguments, **options)
        raise KeyboardInterrupt

    original = getattr(Contributor, method)
    loader = load(alone := peer(strategy=strategy), batch_size=1)
    train(alone, loader, stop=2)
    with monkeypatch.context() as patch:
        patch.setattr(Contributor, method, interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(alone, loader)
    train(alone, loader)
    assert_each_once(alone)
    if strategy.name == "local_sgd":
        assert alone.model.first.tolist() == [1] * 60


def test_a_loader_that_is_dropped_in_mid_run_does_not_keep_its_optimizer(tally):
    model = tally(1, 30)
    with DHT() as dht:
        strategy, inner = Synchronous(target_batch_size=8), torch.optim.SGD(model.parameters())
        opt = Optimizer(inner, dht, run_id="run", strategy=strategy)
        next(iter(SwarmDataLoader(range(30), opt, batch_size=4)))
        opt = weakref.ref(opt)
        assert opt() is None


def test_a_restarted_peer_with_more_epochs_does_not_take_over_a_live_run(peer, tmp_path):
    first = peer(checkpoint_dir=tmp_path)
    train(first, load(first), stop=3)
    first.opt.close()
    live = peer(checkpoint_dir=tmp_path)
    train(live, load(live), stop=3)
    with pytest.raises(MismatchError, match="it has epochs=3"):
        load(peer(checkpoint_dir=tmp_path), epochs=3)


def test_a_billion_samples_cost_no_more_than_a_few(learner, wrap):
    opt = wrap(alone := learner(), target=64)
    loader, seen = SwarmDataLoader(range(10**9), opt, batch_size=32, epochs=3), set()
    for batch in itertools.islice(loader, 20):
        seen.update(batch.tolist())
        alone.compute_batch(4, 0)
        opt.step()
    assert (len(seen), len(loader), opt.global_step) == (640, 31_250_000, 10)
    assert size_of_tree(opt.state_dict()["ledger"]) < 400


def test_it_serves_the_adaptive_batch_size(peer):
    alone = peer(target=Adaptive(reference=6, largest=60))
    train(alone, load(alone, batch_size=8))
    assert len(alone.batches[0][1]) == 3  # A lone peer needs two batches to measure the noise.
    assert_each_once(alone)


def test_it_can_keep_the_order(peer):
    assert next(iter(load(peer(), shuffle=False))).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dataset": range(31)}, "its dataset has 31 samples, and the run's has 30 samples"),
        ({"seed": 1}, "its seed is 1, and the run's is 0"),
        ({"epochs": 3}, "it has epochs=3, and the run has epochs=2"),
    ],
)
def test_a_peer_with_other_data_is_told_so(peer, options, cause):
    train(first := peer(), load(first), stop=4)
    with pytest.raises(MismatchError, match=cause):
        load(peer(), **options)


def test_of_peers_that_begin_together_with_other_seeds_the_odd_one_is_told(peer):
    peers = [peer() for _ in range(3)]
    loaders = [load(each, seed=seed) for each, seed in zip(peers, (0, 0, 1), strict=True)]

    def fail():
        with pytest.raises(MismatchError, match="its seed is 1"), peers[2].opt:
            train(peers[2], loaders[2])

    together(*map(partial, [train] * 2, peers, loaders), fail)
    assert_each_once(peers[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dataset": []}, "the dataset is empty"),
        ({"dataset": ChainDataset([])}, "ChainDataset cannot be dealt out"),
        ({"optimizer": None}, "a peergrad Optimizer"),
        ({"batch_size": 0}, "batch_size"),
        ({"epochs": 0}, "epochs"),
        ({"epochs": 2**62}, "at most"),
        ({"seed": "one"}, "seed"),
        ({"drop_last": True}, "sets drop_last by itself"),
    ],
)
def test_a_bad_argument_is_named(peer, options, cause):
    with pytest.raises(UsageError, match=cause):
        SwarmDataLoader(**{"dataset": range(9), "optimizer": peer().opt, "batch_size": 4} | options)
