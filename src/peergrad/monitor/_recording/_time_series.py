"""The monitor keeps figures over all the time that it has watched, in few points."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from peergrad.monitor._recording._means import RunningMeans

MAX_POINTS = 600
SAMPLE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class TimePoint:
    """Holds the means of some samples' figures, and the time and step of the last."""

    time: float
    global_step: int
    throughput: Mapping[str, float]
    values: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class SavedCharts:
    """These are the charts' points, and where the run stood at the last of them."""

    points: list[TimePoint] = field(default_factory=list)
    samples_per_point: int = 1
    global_step: int = 0
    total_samples: int = 0
    finished: bool = False


class _Bucket:
    """Merges samples as they come, since after some weeks a point takes thousands."""

    def __init__(self) -> None:
        self.count = 0
        self._time, self._step = 0.0, 0
        self._throughput, self._values = RunningMeans(), RunningMeans()

    def add(self, sample: TimePoint) -> None:
        self.count += 1
        self._time, self._step = sample.time, sample.global_step
        self._throughput.add(sample.throughput)
        # One overflow of the loss must not blank out half an hour.
        self._values.add({name: x for name, x in sample.values.items() if math.isfinite(x)})

    def to_point(self) -> TimePoint:
        return TimePoint(
            time=self._time,
            global_step=self._step,
            throughput=dict(self._throughput.means),
            values=dict(self._values.means),
        )


class TimeSeries:
    """Collects samples. When it is full, neighbours merge, and later points take twice as many."""

    def __init__(self, points: Sequence[TimePoint] = (), samples_per_point: int = 1) -> None:
        self._points = list(points)
        self._pending = _Bucket()
        self.samples_per_point = samples_per_point
        self._halve_if_full()

    def add(self, sample: TimePoint) -> None:
        self._pending.add(sample)
        if self._pending.count == self.samples_per_point:
            self._points.append(self._pending.to_point())
            self._pending = _Bucket()
        self._halve_if_full()

    def add_gap(self) -> None:
        """Breaks the charts' lines, for a time in which the run was not watched."""
        self._points, self._pending = self.list_points(), _Bucket()
        if self._points and (last := self._points[-1]).throughput:
            self._points.append(replace(last, throughput={}, values={}))
        self._halve_if_full()

    def list_points(self) -> list[TimePoint]:
        return self._points + ([self._pending.to_point()] if self._pending.count else [])

    def _halve_if_full(self) -> None:
        while len(self._points) >= MAX_POINTS:
            self.samples_per_point *= 2
            self._points = _halve(self._points, self.samples_per_point * SAMPLE_SECONDS)


def _halve(points: list[TimePoint], seconds_per_point: float) -> list[TimePoint]:
    """A gap stays for as long as it is wider than a point."""
    groups: list[list[TimePoint]] = []
    for point, following in zip_longest(points, points[1:]):
        if not point.throughput:
            if following is None or following.time - point.time > seconds_per_point:
                groups.append([point])
        elif groups and len(groups[-1]) == 1 and groups[-1][0].throughput:
            groups[-1].append(point)
        else:
            groups.append([point])
    return list(map(_merge, groups))


def _merge(points: list[TimePoint]) -> TimePoint:
    bucket = _Bucket()
    for point in points:
        bucket.add(point)
    return bucket.to_point()
