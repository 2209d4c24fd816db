"""Works out which past rounds the other peers lack, from what they say about themselves."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from peergrad.averaging import Attribute
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Report
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._round_log import RoundLog
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId
from peergrad.utils import Clock, deserialize, serialize

ATTRIBUTE = "backlog/1"


class Need(NamedTuple):
    """Somebody lacks so many of the latest rounds."""

    rounds: int
    is_fleeting: bool = False
    """If so, they are not worth writing to disk, as for a peer that is just committing one."""


class RoundDemand:
    """A status has the history that a peer holds. One that loads also says what it has fetched."""

    def __init__(self, membership: RunMembership, clock: Clock, limits: RecoveryLimits) -> None:
        self._membership = membership
        self._clock = clock
        self._limits = limits
        self._tips = Attribute(ATTRIBUTE, _parse)
        membership.service.add_attribute(self._tips, b"")
        self._seen: tuple[Mapping[PeerId, Report], Mapping[PeerId, History | None]] = {}, {}
        self._absent: dict[PeerId, tuple[Report, History | None, float]] = {}
        """These peers last said this, and their links dropped at these times."""

    def announce(self, tip: History | None) -> None:
        """Tells the others after which history our download needs rounds."""
        self._membership.service.publish(self._tips, serialize(tip.to_tree()) if tip else b"")

    def needs(self, log: RoundLog, snapshot_bytes: int) -> Iterator[Need]:
        """A peer that has paused needs no rounds that are larger than a snapshot."""
        limits, paused, latest = self._limits, set(), log.rounds[-1]
        totals = accumulate(each.nbytes for each in log.rounds[::-1][: limits.max_logged_rounds])
        yield Need(sum(each <= limits.spare_bytes for each in totals), is_fleeting=True)
        for report, tip, is_linked in self._peers():
            if report.phase is Phase.LOADING and tip is None:
                yield Need(limits.min_logged_rounds)
            elif report.phase is Phase.LOADING and tip is not None:
                yield Need(max(latest.history.rounds - tip.rounds, 0))
            elif report.phase is Phase.REPLAYING:
                yield Need(len(log.after(report.history)))
            elif report.phase.has_called_step and report.history == latest.parent:
                yield Need(1, is_fleeting=is_linked)
            elif report.phase.is_settled:
                paused.add(report.history)
        most_bytes = max(snapshot_bytes, limits.memory_allowance_bytes)
        for rounds in map(log.after, paused):
            is_few = len(rounds) <= limits.max_logged_rounds
            if is_few and sum(each.nbytes for each in rounds) <= most_bytes:
                yield Need(len(rounds))

    def look(self) -> None:
        """Call it often, and before `needs`. It remembers the peers that have gone since."""
        reports, now = self._membership.view.compatible, self._clock()
        earlier, tips = self._seen
        if reports is not earlier:
            gone = earlier.keys() - reports.keys()
            self._absent |= {peer: (earlier[peer], tips.get(peer), now) for peer in gone}
        self._seen = reports, self._tips.copy()
        self._absent = {
            peer: last
            for peer, last in self._absent.items()
            if peer not in reports and now - last[2] < self._limits.absence_seconds
        }

    def _peers(self) -> Iterator[tuple[Report, History | None, bool]]:
        reports, tips = self._seen
        yield from ((each, tips.get(peer), True) for peer, each in reports.items())
        yield from ((each, tip, False) for each, tip, _ in self._absent.values())


def _parse(data: bytes, _: History | None) -> History | None:
    return History.from_tree(deserialize(data)) if data else None
