"""Draws the plot of the page of figures from that page's first table, so the two cannot differ."""

import re
import sys
from typing import NamedTuple

from benchmarks.harness.results import DOCS

_ROW = re.compile(r"^\| (.+?) \| (.+?) \| \*\*([\d.]+)\*\*.*? \| ([\d.]+)[^|]* \|$", re.MULTILINE)


class Result(NamedTuple):
    """Holds one row of the table. Its figure and its target are multiples of its reference."""

    work: str
    reference: str
    figure: float
    target: float


def read_results() -> list[Result]:
    rows = _ROW.findall((DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    return [Result(work, of, float(figure), float(target)) for work, of, figure, target in rows]


def main() -> int:
    from matplotlib import pyplot

    results = read_results()
    places = range(len(results))
    figure, axes = pyplot.subplots(figsize=(10, 0.42 * len(results) + 1), layout="constrained")
    colours = ["tab:blue" if each.figure <= each.target else "tab:orange" for each in results]
    bars = axes.barh(places, [each.figure for each in results], color=colours, height=0.6)
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.plot([each.target for each in results], places, "k|", markersize=20, label="Target")
    axes.axvline(1, color="grey", linestyle=":", label="Reference")
    axes.set_yticks(places, [each.work for each in results])
    axes.set(xlabel="A round's time, as a multiple of the wire time, a round trip or the floor")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=100)
    return 0


if __name__ == "__main__":
    sys.exit(main())
