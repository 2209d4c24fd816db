"""This module makes the tables and plots of `speed.py`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

from benchmarks.rounds.round import Rounds


@dataclass(frozen=True)
class Row:
    """Compares one figure of ours with another, and their ratio with its target."""

    HEADINGS: ClassVar = ["Work", "peergrad", "Against", "Ratio"]

    name: str
    ours: str
    against: str
    ratio: float
    target: float
    medians: Mapping[str, float] = field(default_factory=dict)
    """By system, if the ratio is a speed-up over hivemind. Otherwise it is a cost."""

    @classmethod
    def faster(cls, name: str, medians: Mapping[str, float], target: float) -> Self:
        rivals = [f"{each} {seconds(medians[each])}" for each in medians if each != "peergrad"]
        ours = medians["peergrad"]
        ratio = medians["hivemind"] / ours
        return cls(name, seconds(ours), ", ".join(rivals), ratio, target, medians)

    @classmethod
    def within(cls, name: str, ours: float, other: float, label: str, target: float) -> Self:
        return cls(name, seconds(ours), f"{seconds(other)} {label}", ours / other, target)

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.target if self.medians else self.ratio <= self.target

    @property
    def cells(self) -> list[str]:
        ratio = f"{self.ratio:.1f} times as fast" if self.medians else f"{self.ratio:.2f}"
        return [self.name, self.ours, self.against, ratio]

    @property
    def verdict(self) -> str:
        """Says whether the target is met. Only the command prints this, and not the page."""
        target = f"at {'least' if self.medians else 'most'} {self.target:g}"
        return f"{'Met' if self.is_met else 'MISSED'}: {target}"


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 0.1 else f"{1000 * value:.1f} ms"


def table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def write_page(path: Path, tables: Mapping[str, str]) -> None:
    """Each table replaces the one below the comment `<!-- NAME -->`."""
    text = path.read_text()
    for name, content in tables.items():
        marker = f"<!-- {name} -->\n"
        before, after = text.split(marker)
        text = before + marker + content + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    path.write_text(text)


def plot_chunks(sweep: Mapping[str, Mapping[int, Rounds]], path: Path) -> None:
    from matplotlib import pyplot

    figure, (time, memory) = pyplot.subplots(ncols=2, figsize=(10, 3.5), layout="constrained")
    for name, results in sweep.items():
        time.plot(list(results), [each.median for each in results.values()], "o-", label=name)
        memory.plot(list(results), [each.memory / 1e6 for each in results.values()], "o-")
    sizes = max(map(list, sweep.values()), key=len)
    for axes, label in (time, "Median round, in seconds"), (memory, "Peak growth, in MB"):
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{2 ** size.bit_length() // 1024:,}" for size in sizes])
        axes.minorticks_off()
        axes.set(xlabel="Chunk size, in KiB", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    time.legend(frameon=False)
    figure.savefig(path, dpi=100)
