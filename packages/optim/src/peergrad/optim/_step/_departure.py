"""Keeps a peer from leaving while a live peer lacks a step that no staying peer holds.

Two holders that leave at once must not each rely on the other. So a holder counts as staying only
once it has acknowledged our departure. If it leaves later, it knows that it cannot rely on us.

An observer that saves the run acknowledges only once it has tried to save the last holders' state.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import NamedTuple, NoReturn

from peergrad.averaging import Attribute
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._progress._status import Report, Status
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId
from peergrad.utils import Clock, ProtocolError, deserialize, serialize

logger = logging.getLogger("peergrad.optim")

ATTRIBUTE = "departure/2"
# At an ordinary end, the others commit the last step well within this time.
QUIET_SECONDS = 1.0


class _Intention(NamedTuple):
    """Each peer says this about itself."""

    is_leaving: bool = False
    acknowledged: tuple[bytes, ...] = ()
    """It knows that these peers are leaving."""
    is_saver: bool = False
    """It is an observer, and wants the state before its last holder goes."""

    def encode(self) -> bytes:
        return serialize([self.is_leaving, list(self.acknowledged), self.is_saver])

    @classmethod
    def decode(cls, data: bytes, _: "_Intention | None" = None) -> "_Intention":
        match deserialize(data):
            case [bool(is_leaving), [*acknowledged], bool(is_saver)]:
                return cls(is_leaving, tuple(acknowledged), is_saver)
        raise ProtocolError("it says in a malformed way whether it is leaving")


class Departure:
    """It belongs to the node's loop."""

    def __init__(
        self, us: PeerId, membership: RunMembership, status: Callable[[], Status], clock: Clock
    ) -> None:
        self._us, self._membership, self._status, self._clock = us, membership, status, clock
        self._intentions = Attribute(ATTRIBUTE, self._parse)
        membership.service.add_attribute(self._intentions, _Intention().encode())
        self._somebody_leaves = asyncio.Event()
        self._is_leaving = False

    async def keep_acknowledging(self) -> NoReturn:
        while True:
            await self._somebody_leaves.wait()
            self._somebody_leaves.clear()
            self._publish()

    async def linger(self, seconds: float) -> None:
        """Returns once no live peer depends on this one, or after `seconds`."""
        self._is_leaving = True
        self._publish()
        began, has_warned, savers = self._clock(), False, set[PeerId]()
        while dependants := self._dependants():
            savers = set(dependants) - self._membership.view.compatible.keys()
            waited, step = self._clock() - began, self._status().history.step
            if waited >= seconds:
                logger.warning(
                    "this peer leaves, though %s still lacks step %d", dependants[0], step
                )
                return
            if waited >= QUIET_SECONDS and not has_warned:
                has_warned = True
                text = "close() waits up to %g s for %s, which lacks step %d; no other holder stays"
                who = f"the monitor {first}" if (first := dependants[0]) in savers else first
                logger.warning(text, seconds, who, step)
            until = seconds if has_warned else min(QUIET_SECONDS, seconds)
            await self._membership.service.wait_for_change(began + until)
        if has_warned and (lost := sorted(savers - self._intentions.values.keys())):
            logger.warning("the monitor %s was lost, and may not have saved the last step", lost[0])

    def _dependants(self) -> list[PeerId]:
        ours, lacking = self._status(), []
        if not (ours.phase.is_settled and (ours.history.step or ours.history.is_final)):
            return []
        for peer, report in self._membership.view.compatible.items():
            intention = self._intentions.values.get(peer, _Intention())
            if intention.is_leaving:
                continue
            if report.history.progress < ours.history.progress:
                # A peer that has finished takes nothing further, unless it is a helper.
                lacking += [peer] * (report.pace.is_helper or not report.history.is_final)
            elif report.phase.is_settled and bytes(self._us) in intention.acknowledged:
                return []
        for peer, intention in self._intentions.values.items():
            if intention.is_saver and bytes(self._us) not in intention.acknowledged:
                lacking.append(peer)
        return sorted(lacking)

    def _publish(self) -> None:
        leaving = sorted(bytes(p) for p, each in self._intentions.values.items() if each.is_leaving)
        ours = _Intention(self._is_leaving, () if self._is_leaving else tuple(leaving))
        self._membership.service.publish(self._intentions, ours.encode())

    def _parse(self, data: bytes, _: _Intention | None) -> _Intention:
        if (intention := _Intention.decode(data)).is_leaving:
            self._somebody_leaves.set()
        return intention


class DepartureWatch:
    """This is an observer's side. It belongs to the node's loop."""

    def __init__(self, membership: RunMembership) -> None:
        self._service = membership.service
        self._intentions = Attribute(ATTRIBUTE, _Intention.decode)
        self._service.add_attribute(self._intentions, _Intention().encode())
        self.is_saving = False
        """The last holders are waiting for us."""

    async def run(
        self,
        survey: Callable[[], tuple[Mapping[PeerId, Report], History]],
        save: Callable[[], Awaitable[object]],
    ) -> NoReturn:
        """`survey` gives the peers that the observer follows, and their latest history."""
        released: set[PeerId] = set()
        try:
            self._publish(released)
            while True:
                leaving = {p for p, each in self._intentions.values.items() if each.is_leaving}
                if (due := released & leaving) != leaving:
                    reports, head = survey()
                    staying = (each for peer, each in reports.items() if peer not in leaving)
                    if any(each.can_make_step_after(head) for each in staying):
                        due |= leaving - reports.keys()  # We do not follow those.
                    else:
                        self.is_saving = True
                        await save()
                        self.is_saving, due = False, leaving
                if due == released:
                    await self._service.changes.wait()
                else:
                    self._publish(released := due)
        finally:
            self.is_saving = False
            self._service.publish(self._intentions, _Intention().encode())

    def _publish(self, released: Collection[PeerId]) -> None:
        ours = _Intention(acknowledged=tuple(sorted(map(bytes, released))), is_saver=True)
        self._service.publish(self._intentions, ours.encode())
