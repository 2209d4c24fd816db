import io
import itertools
import json

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

from peergrad.optim import Adaptive, AdaptiveDataLoader, DiLoCo
from peergrad.optim._data._order import SampleOrder
from peergrad.utils import MismatchError, UsageError

DATASET = range(50)


def drawn(batches):
    return [index for batch in batches for index in batch.tolist()]


@pytest.fixture
def load(learner, wrap):
    runs = itertools.count()

    def load(target=20, largest=8, **options):
        opt = wrap(learner(), target=target, run_id=f"run {next(runs)}")
        return AdaptiveDataLoader(DATASET, opt, largest=largest, **options)

    return load


def test_it_tells_the_optimizer_each_size_and_trains_as_plain_pytorch(learner, wrap):
    alone = learner()
    opt = wrap(alone, target=20)
    loader = AdaptiveDataLoader(torch.randn(66, 8), opt, largest=8)
    assert (isinstance(loader, DataLoader), len(loader)) == (True, 10)
    for inputs in loader:
        alone.batches[opt.global_step].append(inputs)
        alone.backward(inputs)
        opt.step()
    sizes = [list(map(len, batches)) for batches in alone.batches.values()]
    assert (sizes, opt.status().samples) == ([[7, 7, 7]] * 3 + [[3]], 3)
    alone.assert_equals(learner().replay([alone], 3), tolerance=1e-6)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"target": 6}, 6),
        ({"target": 2, "smallest": 4}, 4),
        ({"target": 1000}, 8),
        ({"target": Adaptive(reference=6, largest=60)}, 3),  # A lone peer needs two for the noise.
    ],
)
def test_the_size_follows_the_target_within_the_bounds(load, options, size):
    assert len(next(iter(load(**options)))) == size


def test_the_size_follows_this_peers_share(learner, wrap):
    wrap(learner(), target=24)
    assert (
        AdaptiveDataLoader(DATASET, wrap(learner(), target=24), largest=24).micro_batch_size == 12
    )


def test_local_steps_take_the_largest(learner, wrap):
    opt = wrap(learner(), strategy=DiLoCo(inner_steps=3))
    assert AdaptiveDataLoader(DATASET, opt, largest=9).micro_batch_size == 9


def test_each_pass_and_each_peer_has_every_sample_in_an_order_of_its_own(load):
    first, second = load(), load()
    passes = [drawn(first), drawn(first), drawn(second)]
    assert all(sorted(each) == list(DATASET) for each in passes)
    assert len(set(map(tuple, passes))) == 3
    assert (first.epoch, second.epoch) == (2, 1)


def test_a_short_last_batch_can_be_dropped(load):
    loader = load(target=8, drop_last=True)
    assert [list(map(len, loader)) for _ in range(2)] == [[8] * 6] * 2
    assert (len(loader), loader.epoch) == (6, 2)
    assert list(map(len, load(target=64, largest=64, drop_last=True))) == [50]


def test_a_size_counts_for_one_step_and_several_batches_add_up(learner, wrap):
    opt = wrap(alone := learner(), target=100, batch_size=32)
    batches = iter(AdaptiveDataLoader(torch.randn(66, 8), opt, largest=5))
    alone.backward(next(batches))
    opt.step()
    opt.step()
    assert opt.status().samples == 5 + 32
    with torch.no_grad():
        alone.loss(next(batches))
    alone.backward(torch.cat([next(batches), next(batches)]))
    opt.step()
    assert opt.status().samples == 5 + 32 + 10


def test_the_next_loop_begins_after_a_batch_that_has_failed(load):
    loader = load(target=1, collate_fn=lambda batch: 1 / (batch[0] - 7))
    given = []
    with pytest.raises(ZeroDivisionError):
        given.extend(loader)
    assert len(given if loader.epoch else [*given, *loader]) == 49


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
            marks=pytest.mark.large,
        ),
    ],
    ids=["in this process", "with a worker"],
)
def test_it_resumes_after_the_last_batch_that_it_gave(load, options):
    loader = load(**options)
    begun = drawn(itertools.islice(loader, 3))
    torch.save(loader.state_dict(), file := io.BytesIO())
    rest = drawn(loader)
    assert sorted(begun + rest) == list(DATASET)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert drawn(loader) == rest


def test_peers_that_load_one_state_finish_its_pass_in_different_orders(load):
    saved, *others = (load() for _ in range(3))
    begun = drawn(itertools.islice(saved, 3))
    for each in others:
        each.load_state_dict(saved.state_dict())
    first, second = map(drawn, others)
    assert sorted(begun + first) == sorted(begun + second) == list(DATASET)
    assert first != second


def test_a_state_of_format_1_gives_the_same_samples_as_ever():
    stored = """{"peergrad_loader_format": 1, "length": 10, "owner": "ab", "step": 4, "epoch": 2,
        "legs": [[5, 3], [6, 2]]}"""
    order = SampleOrder(10, b"\xab", step=9)
    order.load(json.loads(stored))
    assert (order.epoch, order.rest().tolist()) == (2, [2, 3, 1, 9, 0])


def test_a_state_that_does_not_fit_changes_nothing(load):
    loader = load()
    before = loader.state_dict()
    with pytest.raises(MismatchError, match="saved with 51 samples, and now has 50"):
        loader.load_state_dict(before | {"length": 51})
    for state in None, before | {"legs": [[1, -1]]}, before | {"peergrad_loader_format": 2}:
        with pytest.raises(UsageError, match=r"not the state_dict|upgrade"):
            loader.load_state_dict(state)
    assert loader.state_dict() == before


def test_a_loop_that_a_load_has_overtaken_says_so(load):
    loader = load()
    next(batches := iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(UsageError, match="out of date"):
        next(batches)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dataset": []}, "has 0 samples"),
        ({"dataset": ChainDataset([])}, "a length and indices"),
        ({"optimizer": None}, "a peergrad Optimizer"),
        ({"smallest": 9}, "largest"),
        ({"batch_size": 4}, "sets batch_size by itself"),
        ({"shuffle": False}, "sets shuffle by itself"),
    ],
)
def test_a_bad_argument_is_named(learner, wrap, options, cause):
    sound = {"dataset": DATASET, "optimizer": wrap(learner()), "largest": 8}
    with pytest.raises(UsageError, match=cause):
        AdaptiveDataLoader(**sound | options)
