"""The demo shows live bars on a terminal, and plain lines anywhere else."""

import statistics
import sys
import time
from typing import Self

import rich.progress

from peergrad.demo._messages import PeerJoined, PeerLogged, PeerProgress
from peergrad.demo._verdict import DemoResult

PLAIN_LINES = 20


class ProgressDisplay:
    """Shows each peer's steps and loss, and the kills and joins between them."""

    def __init__(self, peers: int, steps: int) -> None:
        self._steps = steps
        self._started_at = time.monotonic()
        self._printed_step = 0
        self._losses: dict[int, float] = {}
        self._samples: dict[int, int] = {}
        self._bars = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            "{task.fields[details]}",
            rich.progress.TimeElapsedColumn(),
            refresh_per_second=4,
        )
        self._rows = {number: self._add_row(number) for number in range(1, peers + 1)}

    def show_progress(self, number: int, progress: PeerProgress) -> None:
        self._losses[number], details = progress.loss, f"loss {progress.loss:.3f}"
        if progress.samples is not None:
            self._samples[number] = progress.samples
            details += f"  {progress.samples:>6,} samples"
        self._bars.update(self._rows[number], completed=progress.step, details=details)
        next_line_at = self._printed_step + max(self._steps // PLAIN_LINES, 1)
        is_due = self._printed_step < min(next_line_at, self._steps) <= progress.step
        if is_due and not self._bars.live.is_started:
            self._print_line(progress.step)

    def show_kill(self, victim: int, replacement: int) -> None:
        self._losses.pop(victim, None)
        self._bars.remove_task(self._rows.pop(victim))
        self._rows[replacement] = self._add_row(replacement)
        print(f"killed peer {victim}, and started peer {replacement}", flush=True)

    def show_join(self, number: int, joined: PeerJoined) -> None:
        self._bars.update(self._rows[number], completed=joined.step, details="joined")
        loss = joined.held_out_loss
        details = "" if loss is None else f", with a held-out loss of {loss:.3f}"
        print(f"peer {number} joined at step {joined.step}{details}", flush=True)

    def show_log(self, number: int, logged: PeerLogged) -> None:
        print(f"peer {number}: {logged.text}", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        if sys.stdout.isatty():
            self._bars.start()  # What is printed from now on goes above the bars.
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.live.stop()

    def _add_row(self, number: int) -> rich.progress.TaskID:
        return self._bars.add_task(f"peer {number}", total=self._steps, details="starting")

    def _print_line(self, step: int) -> None:
        """The figures are each peer's latest, since a line cannot wait for one that may die."""
        self._printed_step = step
        samples = f"  {sum(self._samples.values()):>7,} samples" if self._samples else ""
        print(
            f"step {step:>{len(str(self._steps))}}/{self._steps}"
            f"  loss {statistics.fmean(self._losses.values()):.3f}"
            f"{samples}  {time.monotonic() - self._started_at:3.0f} s",
            flush=True,
        )


def show_result(result: DemoResult) -> None:
    outcomes = result.outcomes
    first = outcomes[min(outcomes)]
    print(f"\nHeld-out loss: {first.loss_before:.3f} before, {first.loss_after:.3f} after")
    if sent := [each.bytes_sent for each in outcomes.values() if each.bytes_sent is not None]:
        print(f"Sent in rounds: up to {max(sent) / 1e6:,.1f} MB a peer")
    print("\nGenerated text:")
    encoding = sys.stdout.encoding or "ascii"
    for line in first.sample.split("\n"):
        # A barely trained model writes any bytes, control codes among them.
        printable = "".join(each if each.isprintable() else "?" for each in line.expandtabs(4))
        print("  | " + printable.encode(encoding, errors="replace").decode(encoding))
    print("\nWeight digests:")
    for number, outcome in sorted(outcomes.items()):
        print(f"  peer {number:<{len(str(max(outcomes)))}}  {outcome.peer_id}  {outcome.digest}")
    for name, digest in result.other_digests.items():
        print(f"  {name}: {digest}")
    print()
