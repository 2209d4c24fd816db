import pytest

from peergrad.utils import PerformanceEMA, UsageError


class Stopwatch:
    def __init__(self):
        self.now = 0.0
        self.ema = PerformanceEMA(alpha=0.25, clock=lambda: self.now)


def test_the_first_update_is_not_biased_toward_zero():
    watch = Stopwatch()
    assert watch.ema.samples_per_second == 0
    watch.now += 2
    assert watch.ema.update(100) == pytest.approx(50)


def test_it_follows_the_formula():
    ema, mean = PerformanceEMA(alpha=0.25), 0.0
    for count, (samples, seconds) in enumerate([(8, 1.0), (32, 0.5), (4, 3.0)], start=1):
        mean = 0.75 * mean + 0.25 * seconds / samples
        assert ema.update(samples, interval=seconds) == pytest.approx((1 - 0.75**count) / mean)


def test_only_the_paused_time_is_left_out():
    watch = Stopwatch()
    watch.now += 1
    with watch.ema.pause():
        watch.now += 50
        with watch.ema.pause():
            watch.now += 50
        watch.now += 50
    watch.now += 1
    assert watch.ema.update(10) == pytest.approx(5)


def test_a_reset_starts_the_interval_again_also_inside_a_pause():
    watch = Stopwatch()
    watch.now += 100
    with watch.ema.pause():
        watch.now += 100
        watch.ema.reset_timer()
        watch.now += 100
    watch.now += 1
    assert watch.ema.update(10) == pytest.approx(10)


def test_bad_numbers_are_refused():
    with pytest.raises(UsageError, match="alpha"):
        PerformanceEMA(alpha=1.5)
    with pytest.raises(UsageError, match="samples"):
        PerformanceEMA().update(0)
    with pytest.raises(UsageError, match="interval"):
        PerformanceEMA().update(1, interval=float("nan"))
