"""Compares what was measured late in a soak with what was measured once it had warmed up."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

TOLERANCE = 0.1


class Trends:
    """Holds a series of readings for each measure of each peer."""

    def __init__(self, slack: Mapping[str, float]) -> None:
        """`slack` has, for each measure, a growth that is too small to mean anything."""
        self._slack = slack
        self._series: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, peer: str, readings: Mapping[str, float]) -> None:
        for measure, value in readings.items():
            self._series[peer, measure].append(value)

    def report(self) -> dict[str, bool]:
        """Prints the medians of the second and the last quarter, and says which are flat."""
        print("| Peer | Measure | Second quarter | Last quarter |")
        print("|---|---|---|---|")
        grown = []
        for (peer, measure), series in self._series.items():
            quarter = max(len(series) // 4, 1)
            early = statistics.median(series[: 2 * quarter][-quarter:])
            late = statistics.median(series[-quarter:])
            print(f"| {peer} | {measure} | {early:,g} | {late:,g} |")
            if late > early * (1 + TOLERANCE) + self._slack[measure]:
                grown.append(measure)
        return {f"flat: {measure}": measure not in grown for measure in self._slack}
