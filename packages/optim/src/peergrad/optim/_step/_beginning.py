"""A newcomer that finds no history to adopt must decide whether the run is its own to begin.

It is, only if nobody who might hold the run is listed, and nobody who came earlier is about to
begin it. The rule does no I/O.
"""

import math
from collections import Counter
from collections.abc import Mapping

from peergrad.optim._progress._absentees import Absences
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Status
from peergrad.optim._progress._view import RunView
from peergrad.optim._step._limits import StepLimits
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError


class Beginning:
    """It remembers what a newcomer has seen of the peers that it cannot hear."""

    def __init__(self, us: PeerId, limits: StepLimits) -> None:
        self._us = us
        self._limits = limits
        self._absences = Absences()
        self._has_seen_holder = self._is_cut_off = False
        self._relisted_at = -math.inf

    def observe(self, absences: Absences, now: float) -> None:
        self._absences = absences
        self._has_seen_holder |= bool(absences.silent)
        # A holder's listing also runs out if we are the one who is cut off.
        was_cut_off = self._is_cut_off
        self._is_cut_off = self._has_seen_holder and absences.is_cut_off
        if was_cut_off or self._is_cut_off:
            self._relisted_at = now + self._limits.relisting_seconds

    def version_error(self, *, waited: float) -> MismatchError | None:
        """Returns who must upgrade, if the run seems to exist only at another wire version."""
        errors = self._absences.at_other_versions
        is_everyone = len(errors) == len(self._absences.silent)
        if errors and (is_everyone or waited >= self._limits.other_version_seconds):
            return errors[min(errors)]
        return None

    def reason_to_wait(self, view: RunView, now: float) -> str | None:
        """Returns None if nobody may hold the run."""
        if view.incompatible:
            return "its peers train another model or strategy, and have yet to say which"
        if silent := self._absences.silent:
            return (
                f"{len(silent)} of its peers may hold it and do not answer, such as {silent[0]}; "
                "if they have died, the DHT stops listing them within two minutes"
            )
        if now < self._relisted_at:
            return "it has lost touch with the swarm, and so cannot tell whether the run exists"
        if any(each.phase in (Phase.LOADING, Phase.REPLAYING) for each in view.reports.values()):
            return "its other peers are loading its state"
        return None

    def reason_not_to_begin(self, ours: Status, view: RunView) -> str | None:
        """Returns None if a run that nobody holds is ours to begin."""
        statuses = {peer: report.status for peer, report in view.reports.items()}
        if ours.phase is not Phase.ARRIVING:
            return "nobody has begun it, and this peer does not begin a run"
        arriving = {peer: each for peer, each in statuses.items() if each.phase is Phase.ARRIVING}
        first = _first_of(arriving | {self._us: ours})
        return None if first == self._us else f"{first} came earlier, and is to begin it"


def _first_of(arriving: Mapping[PeerId, Status]) -> PeerId:
    """Returns the earliest peer of the commonest config, so that one wrong script stops nobody."""
    counts = Counter(each.config_digest for each in arriving.values())
    return min(arriving, key=lambda p: (-counts[arriving[p].config_digest], arriving[p].ticket, p))
