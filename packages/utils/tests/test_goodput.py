import json
import math
import random
import subprocess
import sys
from dataclasses import astuple
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.utils import UsageError
from peergrad.utils.goodput import Context, Norms


def square_norm(vector):
    return sum(each * each for each in vector)


def mean_of(sizes, gradients):
    columns = zip(*gradients, strict=True)
    return [sum(map(float.__mul__, map(float, sizes), each)) / sum(sizes) for each in columns]


def measure(sizes, gradients):
    gradients = [list(map(float, each)) for each in gradients]
    pairs = zip(sizes, gradients, strict=True)
    return {
        "batch_size": sum(sizes),
        "pieces": len(sizes),
        "weighted_square_norms": sum(size * square_norm(each) for size, each in pairs),
        "mean_square_norm": square_norm(mean_of(sizes, gradients)),
    }


def show(context, noise_scale):
    """An observation of exactly this noise, with a true gradient of 1."""
    mean = 1 + noise_scale / 64
    return context.observe(
        batch_size=64,
        pieces=2,
        weighted_square_norms=64 * mean + noise_scale,
        mean_square_norm=mean,
    )


def with_noise(noise_scale, reference=256, **options):
    context = Context(reference_batch_size=reference, **options)
    for _ in range(5):
        show(context, noise_scale)
    return context


def draw(rng, size, true=(1, 0, 0, 0)):
    """Each sample has a variance of 16."""
    return [rng.gauss(each, 2 / math.sqrt(size)) for each in true]


noise_scales = st.floats(0, 1e6)


@pytest.mark.parametrize(
    ("sizes", "variance", "gain"), [((4, 4), 16, 1.4), ((2, 6), 12, 4 / 3)], ids=str
)
def test_worked_examples(sizes, variance, gain):
    context = Context(reference_batch_size=4)
    assert context.observe(**measure(sizes, [(3, 0), (1, 2)]))
    assert (context.variance, context.square_norm) == pytest.approx((variance, 3))
    assert context.noise_scale == pytest.approx(variance / 3)
    assert (context.gain(8), context.efficiency(8)) == pytest.approx((gain, gain / 2))


def test_a_worked_example_of_the_best_batch():
    context, swarm = with_noise(8192), {"rate": 512, "overhead": 8}
    assert context.best_batch_size(**swarm) == 5793
    assert context.goodput(5793, **swarm) == pytest.approx(181.2, abs=0.05)
    assert context.goodput(256, **swarm) == pytest.approx(30.1, abs=0.05)


def test_a_known_noise_scale_is_recovered_from_unequal_batches():
    rng, sizes = random.Random(0), (2, 8, 54)
    context = Context(reference_batch_size=4, memory=1e12)
    for _ in range(10_000):
        context.observe(**measure(sizes, [draw(rng, size) for size in sizes]))
    assert (context.variance, context.square_norm) == pytest.approx((16, 1), rel=0.02)


@pytest.mark.parametrize("knows_the_mean", [True, False])
@pytest.mark.parametrize("offset", [0, 1], ids=["like data", "unlike data"])
def test_a_difference_between_peers_data_is_not_taken_for_noise(knows_the_mean, offset):
    rng, context = random.Random(0), Context(reference_batch_size=4, memory=1e12)
    for _ in range(3000):
        peers, means = [], []
        for sizes, shift in ((2, 30), offset), ((8, 8, 16), -offset):
            gradients = [draw(rng, size, (1, shift, 0, 0)) for size in sizes]
            peers.append(Norms(**measure(sizes, gradients)))
            means.append(mean_of(sizes, gradients))
        mean = square_norm(mean_of((32, 32), means))
        context.observe_peers(peers, mean_square_norm=mean if knows_the_mean else None)
    assert context.variance == pytest.approx(16, rel=0.03)
    assert context.square_norm == pytest.approx(1 if knows_the_mean else 1 + offset, rel=0.03)


def test_peers_of_one_piece_each_show_the_noise_only_with_their_mean():
    peers = [Norms(**measure([2], [(3, 0)])), Norms(**measure([6], [(1, 2)]))]
    context = Context(reference_batch_size=4)
    assert not context.observe_peers(peers)
    assert not context.observe_peers(peers[:1], mean_square_norm=9.0)
    assert not context.observe_peers([], mean_square_norm=9.0)
    assert context.observe_peers(peers, mean_square_norm=4.5)
    assert context.noise_scale == pytest.approx(4)


@given(st.permutations(range(5)))
def test_the_order_of_peers_changes_no_bit(order):
    rng = random.Random(0)
    peers = [Norms(**measure([n, 3], [draw(rng, n), draw(rng, 3)])) for n in range(1, 6)]
    contexts = [Context(reference_batch_size=4) for _ in range(2)]
    contexts[0].observe_peers(peers)
    contexts[1].observe_peers([peers[index] for index in order])
    assert contexts[0].state_dict() == contexts[1].state_dict()


@given(st.floats(1e-100, 1e100))
def test_the_scale_of_the_loss_does_not_matter(scale):
    context = Context(reference_batch_size=4)
    context.observe(**measure((2, 6), [(3 * scale, 0), (scale, 2 * scale)]))
    assert context.noise_scale == pytest.approx(4)


def test_equal_gradients_have_no_noise_and_opposite_ones_nothing_else():
    quiet, noisy = Context(reference_batch_size=4), Context(reference_batch_size=4)
    quiet.observe(**measure((2, 6), [(1, 2)] * 2))
    noisy.observe(**measure((4, 4), [(1, 2), (-1, -2)]))
    assert (quiet.noise_scale, quiet.gain(64)) == (0, 1)
    assert (noisy.noise_scale, noisy.gain(64)) == (math.inf, 16)
    assert noisy.best_batch_size(rate=1, overhead=1) == 128 * 4
    assert noisy.best_batch_size(rate=1, overhead=0) == 4


def test_with_no_data_a_larger_batch_gains_nothing():
    context = Context(reference_batch_size=4)
    assert [context.gain(size) for size in (2, 4, 64)] == [0.5, 1, 1]


@given(noise_scales, st.integers(1, 10**6))
def test_the_gain_lies_between_one_and_the_scale(noise_scale, size):
    context = with_noise(noise_scale)
    lowest, highest = sorted([1, size / 256])
    assert context.gain(256) == 1
    assert lowest * (1 - 1e-12) <= context.gain(size) <= highest * (1 + 1e-12)


@given(noise_scales, st.floats(0, 100), st.booleans(), st.integers(256, 128 * 256))
def test_no_size_has_more_goodput_than_the_best(noise_scale, overhead, overlap, other):
    context, swarm = (
        with_noise(noise_scale),
        {"rate": 512, "overhead": overhead, "overlap": overlap},
    )
    best = context.goodput(context.best_batch_size(**swarm), **swarm)
    assert best >= context.goodput(other, **swarm) * (1 - 1 / 256)


@pytest.mark.parametrize(
    ("rule", "factor"),
    [("adascale", 1.6), ("adamscale", 1.6**0.5), ("linear", 4), ("sqrt", 2), ("legw", 2)],
)
def test_each_rule(rule, factor):
    assert with_noise(256, rule=rule).lr_factor(1024) == pytest.approx(factor)


def test_legw_warms_up_by_progress_for_longer_at_a_larger_batch():
    context, factors = with_noise(256, rule="legw", warmup_steps=1), []
    for _ in range(4):
        factors.append(context.lr_factor(1024))
        context.advance(1024)
    assert factors == pytest.approx([0, 0.8, 1.6, 2])
    assert context.progress == pytest.approx(6.4)


def test_the_estimate_follows_a_change_and_withstands_a_spike():
    context = Context(reference_batch_size=64, memory=640)
    for noise_scale in [10] * 100 + [100] * 100:
        show(context, noise_scale)
    assert context.noise_scale == pytest.approx(100, rel=0.01)
    context.observe(batch_size=64, pieces=2, weighted_square_norms=64e30, mean_square_norm=1e30)
    assert context.noise_scale > 25


def test_one_low_estimate_from_a_huge_batch_hardly_moves_the_learning_rate():
    context, size = Context(reference_batch_size=32), 4096
    for square_norm in [1.0] * 100 + [0.0]:
        total = square_norm + 1000 / size
        norms = {"weighted_square_norms": size * total + 1000, "mean_square_norm": total}
        before = context.lr_factor(size)
        assert context.observe(batch_size=size, pieces=2, **norms)
    assert before < context.lr_factor(size) < 1.1 * before


def test_scalars_of_array_libraries_count_as_plain_numbers():
    plain, wrapped = (Context(reference_batch_size=4) for _ in range(2))
    norms = measure((2, 6), [(3, 0), (1, 2)])
    assert plain.observe(**norms)
    scalars = {name: SimpleNamespace(item=lambda v=value: v) for name, value in norms.items()}
    assert wrapped.observe(**scalars)
    assert repr(wrapped.state_dict()) == repr(plain.state_dict())


@pytest.mark.parametrize(
    "bad", [math.nan, math.inf, -math.inf, -1, pytest.param(10**400, id="huge")]
)
def test_a_bad_observation_changes_nothing(bad):
    context, sound = with_noise(100), measure((2, 6), [(3, 0), (1, 2)])
    before = context.state_dict()
    for name in sound:
        assert not context.observe(**sound | {name: bad})
    assert not context.observe_peers([Norms(**sound)], mean_square_norm=bad)
    assert not context.observe_time(rate=bad, overhead=1)
    assert not context.observe_time(rate=1, overhead=bad)
    assert context.state_dict() == before


def test_the_target_waits_for_data_and_then_at_most_doubles_or_halves():
    context, targets = Context(reference_batch_size=256, largest_batch_size=3000), []
    for overhead in [8] * 9 + [0] * 6:
        show(context, 8192)
        context.observe_time(rate=512, overhead=overhead)
        targets.append(context.update_target())
    assert targets == [256] * 4 + [512, 1024, 2048] + [3000] * 4 + [1500, 750, 375, 256]


def test_the_target_ignores_a_small_change_and_one_slow_round():
    context = with_noise(256)
    for overhead in 1, 1, 1, 1.08, 1.08, 1.08, 100:
        context.observe_time(rate=1024, overhead=overhead)
        assert context.update_target() == 512
    assert context.update_target(overlap=True) == 1024


@given(st.integers(1, 5000), st.integers(1, 64), st.integers(0, 64), st.integers(1, 3))
def test_a_split_covers_the_batch_within_its_bounds(samples, smallest, extra, pieces):
    size, count = astuple(
        Context.split(samples, smallest=smallest, largest=smallest + extra, pieces=pieces)
    )
    assert smallest <= size <= smallest + extra
    assert size * (count - 1) < samples <= size * count


def test_a_split_is_even():
    assert astuple(Context.split(100, largest=64)) == (50, 2)
    assert astuple(Context.split(40, largest=64)) == (40, 1)
    assert astuple(Context.split(40, largest=64, pieces=2)) == (20, 2)
    assert astuple(Context.split(40, smallest=40, largest=64, pieces=2)) == (40, 1)


def test_a_restored_context_goes_on_as_if_unbroken():
    first, second = with_noise(1000), Context(reference_batch_size=256)
    first.observe_time(rate=512, overhead=8)
    first.advance(first.update_target())
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for each in first, second:
        show(each, 50)
        each.advance(each.update_target())
    assert second.state_dict() == first.state_dict()


def test_a_state_of_format_1_opens():
    context = Context(reference_batch_size=4)
    stored = """{"format": 1, "variance": 6.0, "square_norm": 1.5, "weight": 0.5, "observations": 7,
        "progress": 9.5, "target": 6, "rates": [8.0], "overheads": [2.0]}"""
    context.load_state_dict(json.loads(stored))
    assert (context.variance, context.noise_scale, context.progress) == (12, 4, 9.5)
    assert (context.target, context.update_target()) == (6, 8)


@pytest.mark.parametrize(
    "damage", [{"format": 2}, {"weight": math.nan}, {"rates": [0.0]}, {"target": None}], ids=str
)
def test_a_damaged_state_is_refused(damage):
    context = with_noise(100)
    before = context.state_dict()
    with pytest.raises(UsageError, match=r"damaged|upgrade"):
        context.load_state_dict(with_noise(5).state_dict() | damage)
    assert context.state_dict() == before


@pytest.mark.parametrize(
    "options",
    [
        {"reference_batch_size": 0},
        {"largest_batch_size": 3},
        {"rule": "adam"},
        {"warmup_steps": 5},
        {"memory": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Context(**{"reference_batch_size": 4} | options)


def test_it_needs_no_framework():
    program = (
        "import sys, peergrad.utils.goodput; sys.exit(bool({'torch', 'numpy'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
