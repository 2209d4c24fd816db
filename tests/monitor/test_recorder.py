"""What the monitor makes of statuses and bulletins, on a clock of the test's."""

import math
import weakref

import pytest

from peergrad.monitor._recording._inquiry import Inquiry
from peergrad.monitor._recording._peers import MAX_GONE
from peergrad.monitor._recording._recorder import RunRecorder
from peergrad.monitor._recording._rounds import MAX_EXCLUSIONS, MAX_ROUNDS
from peergrad.monitor._recording._time_series import MAX_POINTS, TimePoint, TimeSeries
from peergrad.optim import Bulletin, PeerStatus, RoundReport, RunListing, RunStatus
from peergrad.p2p import Identity
from peergrad.utils import Runtime

A, B, C = (Identity().peer_id for _ in range(3))


class Watch:
    def __init__(self):
        self.now, self.relayed = 0.0, set()
        runtime = Runtime(clock=lambda: self.now, wall_clock=lambda: self.now)
        self.recorder = RunRecorder("run", runtime, self.relayed.__contains__)

    def hear(self, peer, *rounds, name=None, relayed_links=0, **values):
        figures = {"contributed_samples": 0, "relayed_links": relayed_links}
        self.recorder.add(
            Bulletin(peer_id=peer, name=name, values=values, rounds=rounds, **figures)
        )

    def report(self, *peers, **options):
        return self.recorder.report(status_of(*peers, **options))


def status_of(*training, step=0, behind=(), joining=()):
    groups = {"training": training, "behind": behind, "joining": joining}
    peers = {
        peer: PeerStatus(activity=activity, step=step, samples=0, samples_per_second=50)
        for activity, group in groups.items()
        for peer in group
    }
    figures = {"samples": 0, "target_samples": 100, "seconds_to_next_step": None}
    rate = 50.0 * len(training)
    return RunStatus(
        step=step, total_samples=100 * step, peers=peers, samples_per_second=rate, **figures
    )


def round_at(step, *, excluded=None, exchange=1.0, attempts=1):
    return RoundReport(
        step=step,
        id=f"round {step}",
        samples=100,
        contributors=2,
        excluded=excluded or {},
        own_samples=50,
        attempts=attempts,
        seconds={"exchange": exchange},
        bytes_sent=10,
        bytes_received=10,
    )


@pytest.fixture
def watch():
    return Watch()


def test_a_round_merges_its_members_accounts_and_counts_each_once(watch):
    for _ in range(2):  # As after a broken connection.
        watch.hear(A, round_at(1, exchange=1, excluded={C: "late"}))
        watch.hear(B, round_at(1, exchange=3, excluded={C: "late"}, attempts=2))
    report = watch.report(A, B, step=1)
    [merged] = report.rounds
    assert (merged.bytes_sent, merged.seconds["exchange"], merged.attempts) == (20, 2, 2)
    assert vars(report.totals) == {"rounds": 1, "bytes_sent": 20, "exclusions": 1}


def test_an_exclusion_outlasts_its_round_and_names_a_peer_that_has_gone(watch):
    watch.hear(C, name="laptop")
    watch.hear(A, *(round_at(step, excluded={C: "late"}) for step in (1, 2)))
    watch.hear(A, *map(round_at, range(3, 200)))
    watch.hear(B, round_at(2, excluded={C: "late"}))  # From a peer that had paused.
    report = watch.report(A, B, step=199)
    assert [each.step for each in report.rounds] == list(range(199, 199 - MAX_ROUNDS, -1))
    assert [vars(each) for each in report.exclusions] == [
        {"id": str(C), "name": "laptop", "reason": "late", "rounds": 2, "last_step": 2}
    ]


def test_values_are_means_over_the_peers_that_are_up_to_date(watch):
    watch.hear(A, accuracy=0.5, loss=1.0, norm=math.inf)
    watch.hear(B, loss=2.0, norm=-math.inf)
    watch.hear(C, loss=99.0)
    values = watch.report(A, B, behind=[C]).values
    assert list(values.items())[:2] == [("loss", 1.5), ("accuracy", 0.5)]
    assert math.isnan(values["norm"])
    assert watch.report(B).values["loss"] == 2


def test_numbered_peers_are_listed_in_the_order_of_their_numbers(watch):
    for peer, name in {A: "peer 10", B: "peer 2", C: "laptop 30"}.items():
        watch.hear(peer, name=name)
    assert [peer.name for peer in watch.report(A, B, C).peers] == ["laptop 30", "peer 2", "peer 10"]


def test_a_peer_is_relayed_if_any_of_its_links_is(watch):
    watch.hear(A, name="a", relayed_links=1)
    watch.hear(B, name="b")
    watch.hear(C, name="c")
    watch.relayed.add(B)
    assert [peer.relayed for peer in watch.report(A, B, C).peers] == [True, True, False]


@pytest.mark.parametrize("seconds_a_step", [0.5, 7, 600])
def test_the_counted_rate_is_steady_between_rounds_and_falls_in_a_stall(watch, seconds_a_step):
    watch.hear(A, *map(round_at, range(1, 50)))  # These ended before we came.
    assert watch.report(A).counted_samples_per_second is None
    for step in range(50, 150):
        watch.now += seconds_a_step / 2
        watch.hear(A, round_at(step))
        watch.hear(B, round_at(step))
        watch.now += seconds_a_step / 2
        if step > 50:
            assert watch.report(A, B).counted_samples_per_second == pytest.approx(
                100 / seconds_a_step
            )
    watch.now += 1000 * seconds_a_step
    assert watch.report(A, B).counted_samples_per_second < 5 / seconds_a_step


def test_the_last_step_stays_when_the_trainers_leave_and_follows_a_restart(watch):
    watch.hear(A, round_at(1), round_at(2))
    watch.report(A, step=2)
    watch.hear(A, round_at(3))  # Its last word, between two of our looks.
    for report in watch.report(), watch.report(joining=[B]):
        assert (report.global_step, report.total_samples) == (3, 300)
    report = watch.report(B, step=1)
    assert (report.global_step, [each.step for each in report.rounds]) == (1, [1])


def test_a_run_that_has_gone_back_says_so_until_it_has_made_up_the_steps(watch):
    texts = []
    for step in 83, 0, 10, 0, 82, 83:
        watch.recorder.sample(status_of(A, step=step))
        texts.append(watch.report(A, step=step).state_text)
    assert texts == ["Training.", *["Training. The run has gone back from step 83."] * 4, texts[0]]


@pytest.mark.parametrize(("step", "state"), [(20, "finished"), (25, "trainers_gone")])
def test_a_listed_end_does_not_count_once_the_run_has_gone_past_it(watch, step, state):
    watch.recorder.sample(status_of(A, step=step))
    listing = RunListing(step=20, total_samples=2000, finished=True)
    watch.recorder.add_inquiry(Inquiry(reaches_swarm=True, runs={"run": listing}))
    assert (watch.report().state, watch.report().global_step) == (state, step)


def test_an_end_that_is_listed_after_the_trainers_have_gone_counts_at_any_step(watch):
    watch.recorder.sample(status_of(A, step=25))
    for step, state in (20, "trainers_gone"), (20, "trainers_gone"), (3, "finished"):
        listing = RunListing(step=step, total_samples=100 * step, finished=True)
        watch.recorder.add_inquiry(Inquiry(reaches_swarm=True, runs={"run": listing}))
        assert watch.report().state == state
    assert watch.report().global_step == 3


def test_a_long_run_with_churn_takes_bounded_memory_and_keeps_its_whole_curve(watch):
    for second in range(10_000):
        watch.now = second
        if second % 50 == 0:
            peer = Identity().peer_id
        loss = math.inf if second == 5000 else second
        watch.hear(peer, round_at(second + 1, excluded={peer: "late"}), loss=loss)
        watch.recorder.sample(status_of(peer, step=second + 1))
    report, points = watch.report(peer, step=10_000), watch.recorder.history.list_points()
    assert (len(report.peers), len(report.exclusions)) == (1 + MAX_GONE, MAX_EXCLUSIONS)
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS
    assert (points[0].time, points[-1].time) == (31, 9999)
    # Each is the mean of the 32 seconds up to it.
    expected = [point.time - 15.5 for point in points[:-1]]
    assert [point.values["loss"] for point in points[:-1]] == pytest.approx(expected, abs=1)


def test_a_point_that_spans_an_hour_keeps_none_of_its_samples():
    series, samples = TimeSeries(samples_per_point=4096), []
    for second in range(1000):
        sample = TimePoint(time=second, global_step=0, throughput={}, values={"loss": second})
        series.add(sample)
        samples.append(weakref.ref(sample))
    assert not any(each() for each in samples[:-1])
    assert [point.values for point in series.list_points()] == [{"loss": pytest.approx(499.5)}]


def test_a_gap_stays_in_the_charts_until_a_point_is_as_wide(watch):
    def gaps_after(seconds):
        for _ in range(seconds):
            watch.now += 1
            watch.recorder.sample(status_of(A))
        return sum(not each.throughput for each in watch.recorder.history.list_points())

    gaps_after(100)
    watch.recorder.history.add_gap()
    watch.now += 10
    assert (gaps_after(2_000), gaps_after(20_000)) == (1, 0)
