"""Times averaging rounds on slow, long, lossy and unequal links, against their wire time.

Each peer is a process on a host of its own, with default settings, and checks every value of every
round. It needs Linux, iproute2 and nftables.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass, replace
from itertools import product

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate
from benchmarks.rounds.round import (
    SYSTEMS,
    Rounds,
    Work,
    WrongResultError,
    equal_shapes,
    time_rounds,
)
from peergrad.averaging._matchmaking._shards import water_fill
from tools.netns.hosts import Internet

TINY_ROUND_TRIP, TINY_TARGET = 0.1, 2.5


@dataclass(frozen=True, kw_only=True)
class Case:
    """Describes the links of one measurement, and its target."""

    megabits: tuple[float, ...]
    round_trip: float = 0.0
    jitter: float = 0.0
    loss: float = 0.0
    congestion_control: str = "cubic"
    values: int
    warm_up_rounds: int = 1
    """These let the peers measure their links and add subflows."""
    target: float
    """The most that the median round may take, in wire times."""

    @property
    def wire_seconds(self) -> float:
        """With the best split, in which a peer with the share f moves 1 + (n - 2) f tensors."""
        rates = [each * 1e6 / 8 for each in self.megabits]
        return max(
            (1 + (len(rates) - 2) * share) * 4 * self.values / rate
            for share, rate in zip(water_fill(rates), rates, strict=True)
        )


_PAIR = Case(megabits=(100, 100), round_trip=0.1, values=12_000_000, target=1.15)
_NEAR = Case(megabits=(100,) * 4, values=6_000_000, target=1.15)
_FOUR = replace(_NEAR, round_trip=0.1, values=25_000_000)
CASES = {
    "lossy": replace(_PAIR, loss=0.001, warm_up_rounds=2, target=1.6),
    "lossy-bbr": replace(_PAIR, loss=0.01, congestion_control="bbr", warm_up_rounds=2, target=1.4),
    "clean": _PAIR,
    "clean-bbr": replace(_PAIR, congestion_control="bbr"),
    "four-lossy": replace(_FOUR, loss=0.001, jitter=0.005, target=1.6),
    "four-clean": _FOUR,
    "near": _NEAR,
    "one-slow": replace(_NEAR, megabits=(100, 100, 100, 10), values=2_000_000, target=1.2),
    "one-fast": replace(_NEAR, megabits=(500, 50, 50, 50), warm_up_rounds=5, target=1.2),
}


def time_case(case: Case, system: str, count: int) -> Rounds:
    """Runs the warm-up and `count` more rounds."""
    with Internet(round_trip=case.round_trip, jitter=case.jitter) as internet:
        hosts = [
            internet.add_host(
                megabits=each, loss=case.loss, congestion_control=case.congestion_control
            )
            for each in case.megabits
        ]
        work = Work(peers=len(hosts), shapes=equal_shapes(case.values))
        return time_rounds(system, work, case.warm_up_rounds - 1 + count, hosts)


def time_tiny_rounds(system: str) -> tuple[float, float]:
    """Returns the round trips of a round among others, and of one that all begin together."""
    figures = []
    for repeats, count in (20, 3), (1, 9):
        with Internet(round_trip=TINY_ROUND_TRIP) as internet:
            work = Work(shapes=equal_shapes(1000), repeats=repeats)
            rounds = time_rounds(system, work, count, [internet.add_host() for _ in range(4)])
        if rounds.wrong and system == "peergrad":
            raise WrongResultError(f"{rounds.wrong} rounds gave a wrong mean")
        figures.append(rounds.median / TINY_ROUND_TRIP)
    return figures[0], figures[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "tiny"], default=[*CASES, "tiny"])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["peergrad"])
    parser.add_argument("--rounds", type=int, default=5, help="after the warm-up")
    options = parser.parse_args()
    isolate(options.systems)

    print("| Case | System | Wire time | First round | Median after warm-up | Range | Wrong |")
    print("|---|---|---|---|---|---|---|")
    targets = {}
    for name, system in product(filter(CASES.__contains__, options.cases), options.systems):
        case = CASES[name]
        rounds = time_case(case, system, options.rounds)
        times = [seconds / case.wire_seconds for seconds in rounds.seconds]
        median = statistics.median(rest := times[case.warm_up_rounds :])
        print(
            f"| {name} | {system} | {case.wire_seconds:.2f} s | {times[0]:.2f} | {median:.2f} "
            f"| {min(rest):.2f} to {max(rest):.2f} | {rounds.wrong} of {len(times)} |",
            flush=True,
        )
        if system == "peergrad":
            is_met = median <= case.target and not rounds.wrong
            targets[f"{name}: right, and within {case.target:g} wire times"] = is_met
    for system in options.systems if "tiny" in options.cases else ():
        steady, alone = time_tiny_rounds(system)
        print(f"\nA tiny round of {system}: {steady:.2f} round trips, or {alone:.2f} by itself")
        if system == "peergrad":
            targets[f"tiny: within {TINY_TARGET:g} round trips"] = steady <= TINY_TARGET
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
