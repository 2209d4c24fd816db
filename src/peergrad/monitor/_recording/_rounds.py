"""The monitor lists the latest rounds, and the peers that they left out."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from peergrad.monitor._recording._means import means_by_name
from peergrad.monitor._report import ExclusionEntry, RoundEntry, RoundTotals
from peergrad.optim import RoundReport
from peergrad.p2p import PeerId

MAX_ROUNDS = 64
MAX_EXCLUSIONS = 32
PHASES = ("prepare", "matchmaking", "exchange", "commit", "apply")


class ObservedRounds:
    """Puts each round together from its members' reports, and keeps the latest."""

    def __init__(self) -> None:
        self.totals = RoundTotals()
        self._reports: dict[str, dict[PeerId, RoundReport]] = {}
        self._steps: dict[str, int] = {}
        # Apart from the rounds, since a rare fault would scroll away with them unseen.
        self._times_excluded: Counter[tuple[PeerId, str]] = Counter()
        self._last_excluded: dict[tuple[PeerId, str], int] = {}

    @property
    def latest_step(self) -> int:
        return max(self._steps.values(), default=0)

    @property
    def longest_seconds(self) -> float | None:
        """No member has spent longer than this on one of the latest rounds.

        Matchmaking does not count, since a wait for peers can take hours in a sound run.
        """
        times = (each.seconds for members in self._reports.values() for each in members.values())
        return max((sum(t.values()) - t.get("matchmaking", 0) for t in times), default=None)

    def add(self, member: PeerId, report: RoundReport) -> None:
        """Counts a report once, however often it comes."""
        if report.id not in self._reports:
            if len(self._steps) == MAX_ROUNDS:
                oldest = min(self._steps, key=self._steps.__getitem__)
                if report.step <= self._steps[oldest]:
                    return
                self._forget(oldest)
            self._begin(report)
        if member not in (reports := self._reports[report.id]):
            reports[member] = report
            sent = self.totals.bytes_sent + report.bytes_sent
            self.totals = replace(self.totals, bytes_sent=sent)

    def rewind(self, step: int) -> None:
        """The run has gone back to `step`, as from a checkpoint."""
        for round_id in [each for each, at in self._steps.items() if at > step]:
            self._forget(round_id)

    def list_rounds(self) -> list[RoundEntry]:
        rounds = (_merge(list(each.values())) for each in self._reports.values())
        return sorted(rounds, key=lambda each: -each.step)

    def list_exclusions(self, name_of: Callable[[PeerId], str | None]) -> list[ExclusionEntry]:
        return [
            ExclusionEntry(
                id=str(peer),
                name=name_of(peer),
                reason=reason,
                rounds=self._times_excluded[peer, reason],
                last_step=step,
            )
            for (peer, reason), step in reversed(self._last_excluded.items())
        ]

    def _begin(self, report: RoundReport) -> None:
        self._reports[report.id], self._steps[report.id] = {}, report.step
        self.totals = replace(
            self.totals,
            rounds=self.totals.rounds + 1,
            exclusions=self.totals.exclusions + len(report.excluded),
        )
        for case in report.excluded.items():
            self._times_excluded[case] += 1
            self._last_excluded.pop(case, None)  # So that it moves to the end.
            self._last_excluded[case] = report.step
        for case in list(self._last_excluded)[:-MAX_EXCLUSIONS]:
            del self._last_excluded[case], self._times_excluded[case]

    def _forget(self, round_id: str) -> None:
        del self._reports[round_id], self._steps[round_id]


def _merge(reports: list[RoundReport]) -> RoundEntry:
    first, seconds = reports[0], means_by_name(each.seconds for each in reports)
    return RoundEntry(
        step=first.step,
        id=first.id,
        samples=first.samples,
        contributors=first.contributors,
        attempts=max(each.attempts for each in reports),
        seconds={phase: seconds.get(phase, 0.0) for phase in PHASES},
        bytes_sent=sum(each.bytes_sent for each in reports),
        excluded={str(peer): reason for peer, reason in first.excluded.items()},
    )
