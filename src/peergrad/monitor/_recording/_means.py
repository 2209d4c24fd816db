"""This module takes means by name, of figures that not every peer has."""

from collections import Counter
from collections.abc import Iterable, Mapping


class RunningMeans:
    """Keeps only the means so far, however many figures it is given."""

    def __init__(self) -> None:
        self.means: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    def add(self, figures: Mapping[str, float]) -> None:
        self._counts.update(figures.keys())
        for name, value in figures.items():
            # A sum could overflow, and a difference would turn a diverged run's infinity into NaN.
            share = 1 / self._counts[name]
            self.means[name] = self.means.get(name, 0) * (1 - share) + value * share


def means_by_name(figures: Iterable[Mapping[str, float]]) -> dict[str, float]:
    running = RunningMeans()
    for each in figures:
        running.add(each)
    return running.means
