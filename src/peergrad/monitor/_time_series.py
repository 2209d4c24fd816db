"""The monitor keeps figures over all the time that it has watched, in few points."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from peergrad.monitor._means import means_by_name

MAX_POINTS = 600


@dataclass(frozen=True, kw_only=True)
class TimePoint:
    """Holds the means of some samples' figures, and the time and step of the last."""

    time: float
    global_step: int
    throughput: Mapping[str, float]
    values: Mapping[str, float]


class TimeSeries:
    """Collects samples. When it is full, neighbours merge, and later points take twice as many."""

    def __init__(self) -> None:
        self._points: list[TimePoint] = []
        self._pending: list[TimePoint] = []
        self._samples_per_point = 1

    def add(self, sample: TimePoint) -> None:
        self._pending.append(sample)
        if len(self._pending) == self._samples_per_point:
            self._points.append(_merge(self._pending))
            self._pending = []
        if len(self._points) == MAX_POINTS:
            self._points = [_merge(self._points[at : at + 2]) for at in range(0, MAX_POINTS, 2)]
            self._samples_per_point *= 2

    def list_points(self) -> list[TimePoint]:
        return [*self._points, _merge(self._pending)] if self._pending else list(self._points)


def _merge(points: list[TimePoint]) -> TimePoint:
    return TimePoint(
        time=points[-1].time,
        global_step=points[-1].global_step,
        throughput=means_by_name(point.throughput for point in points),
        # One overflow of the loss must not blank out half an hour.
        values=means_by_name(
            {name: value for name, value in point.values.items() if math.isfinite(value)}
            for point in points
        ),
    )
