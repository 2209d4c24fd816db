"""Times averaging rounds on slow, long and unequal links, against the least that the links allow.

Each peer is a process on a host of its own, with default settings, and checks every value of every
round. It needs Linux, iproute2 and nftables.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass
from itertools import product

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate
from benchmarks.rounds.round import SYSTEMS, Rounds, Work, equal_shapes, time_rounds
from peergrad.averaging._matchmaking._shards import water_fill
from tools.netns.hosts import Internet


@dataclass(frozen=True, kw_only=True)
class Case:
    """Describes the links of one measurement, and its target."""

    megabits: tuple[float, ...]
    round_trip: float = 0.0
    values: int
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


CASES = {
    "slow": Case(megabits=(100,) * 4, values=6_000_000, target=1.15),
    "long": Case(megabits=(100,) * 4, round_trip=0.1, values=25_000_000, target=1.3),
    "unequal": Case(megabits=(100, 100, 100, 10), values=6_000_000, target=1.2),
}


def time_case(case: Case, system: str, congestion: str, count: int) -> Rounds:
    with Internet(round_trip=case.round_trip) as internet:
        hosts = [
            internet.add_host(megabits=each, congestion_control=congestion)
            for each in case.megabits
        ]
        work = Work(peers=len(hosts), shapes=equal_shapes(case.values))
        return time_rounds(system, work, count, hosts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["peergrad"])
    parser.add_argument("--congestion", nargs="+", default=["cubic", "bbr"], metavar="ALGORITHM")
    parser.add_argument("--rounds", type=int, default=5, help="after the first")
    options = parser.parse_args()
    isolate(options.systems)

    print("| Case | TCP | System | Wire time | First round | Median of the rest | Range | Wrong |")
    print("|---|---|---|---|---|---|---|---|")
    targets = {}
    for name, congestion, system in product(options.cases, options.congestion, options.systems):
        case = CASES[name]
        rounds = time_case(case, system, congestion, options.rounds)
        times, wrong = rounds.seconds, rounds.wrong
        first, *rest = (seconds / case.wire_seconds for seconds in times)
        median = statistics.median(rest)
        print(
            f"| {name} | {congestion} | {system} | {case.wire_seconds:.2f} s | {first:.2f}x "
            f"| {median:.2f}x | {min(rest):.2f} to {max(rest):.2f}x | {wrong} of {len(times)} |",
            flush=True,
        )
        if system == "peergrad":
            is_met = median <= case.target and not wrong
            targets[f"{name}, {congestion}: right, and within {case.target:g}x"] = is_met
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
