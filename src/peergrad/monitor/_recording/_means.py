"""This module takes means by name, of figures that not every peer has."""

from collections import defaultdict
from collections.abc import Iterable, Mapping


def means_by_name(figures: Iterable[Mapping[str, float]]) -> dict[str, float]:
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for each in figures:
        for name, value in each.items():
            columns[name].append(value)
    # Not `statistics.fmean`, which raises on the infinities of a run that has diverged.
    return {name: sum(value / len(column) for value in column) for name, column in columns.items()}
