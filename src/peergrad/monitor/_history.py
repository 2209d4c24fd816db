"""Figures over the whole time that we have watched, in a bounded number of points."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from peergrad.monitor._means import means_by_name

MAX_POINTS = 600


@dataclass(frozen=True, kw_only=True)
class Point:
    """The time and step are those of its last sample, and the figures are means."""

    time: float
    global_step: int
    throughput: Mapping[str, float]
    values: Mapping[str, float]


class History:
    """When it is full, neighbours merge, and each later point takes twice as many samples."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._pending: list[Point] = []
        self._samples_a_point = 1

    def add(self, sample: Point) -> None:
        self._pending.append(sample)
        if len(self._pending) == self._samples_a_point:
            self._points.append(_merge(self._pending))
            self._pending = []
        if len(self._points) == MAX_POINTS:
            self._points = [_merge(self._points[at : at + 2]) for at in range(0, MAX_POINTS, 2)]
            self._samples_a_point *= 2

    def list_points(self) -> list[Point]:
        return [*self._points, _merge(self._pending)] if self._pending else list(self._points)


def _merge(points: list[Point]) -> Point:
    return Point(
        time=points[-1].time,
        global_step=points[-1].global_step,
        throughput=means_by_name(point.throughput for point in points),
        # One overflow of the loss must not blank out half an hour.
        values=means_by_name(
            {name: value for name, value in point.values.items() if math.isfinite(value)}
            for point in points
        ),
    )
