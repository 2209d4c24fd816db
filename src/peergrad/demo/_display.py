"""Live bars on a terminal, and plain lines anywhere else."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import rich.progress

from peergrad.demo._messages import Outcome, Progress

PLAIN_LINES = 20


class Display:
    def __init__(self, peers: int, steps: int) -> None:
        self._peers = peers
        self._steps = steps
        self._started_at = time.monotonic()
        self._reports: defaultdict[int, list[Progress]] = defaultdict(list)
        self._bars = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            "{task.fields[details]}",
            rich.progress.TimeElapsedColumn(),
            refresh_per_second=4,
        )
        self._rows = [
            self._bars.add_task(f"peer {index + 1}", total=steps, details="starting")
            for index in range(peers)
        ]

    def update(self, progress: Progress) -> None:
        if self._bars.live.is_started:
            details = f"loss {progress.loss:.3f}  {progress.samples:>6,} samples"
            self._bars.update(self._rows[progress.index], completed=progress.step, details=details)
        elif (
            progress.step % max(self._steps // PLAIN_LINES, 1) == 0 or progress.step == self._steps
        ):
            self._reports[progress.step].append(progress)
            if len(self._reports[progress.step]) == self._peers:
                self._print_line(self._reports.pop(progress.step))

    def __enter__(self) -> Self:
        if sys.stdout.isatty():
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.live.stop()

    def _print_line(self, reports: list[Progress]) -> None:
        print(
            f"step {reports[0].step:>{len(str(self._steps))}}/{self._steps}"
            f"  loss {statistics.fmean(report.loss for report in reports):.3f}"
            f"  {sum(report.samples for report in reports):>7,} samples"
            f"  {time.monotonic() - self._started_at:3.0f} s",
            flush=True,
        )


def show_outcome(outcomes: Sequence[Outcome]) -> None:
    first = outcomes[0]
    print(f"\nHeld-out loss: {first.loss_before:.3f} before, {first.loss_after:.3f} after")
    print("\nGenerated text:")
    encoding = sys.stdout.encoding or "ascii"
    for line in first.sample.split("\n"):
        # A barely trained model writes any bytes, control codes among them.
        printable = "".join(each if each.isprintable() else "?" for each in line.expandtabs(4))
        print("  | " + printable.encode(encoding, errors="replace").decode(encoding))
    print("\nWeight digests:")
    for index, outcome in enumerate(outcomes, start=1):
        print(f"  peer {index}  {outcome.peer_id}  {outcome.digest}")
    print()
