"""Reads a run's membership as the statuses of a pipeline's peers, and publishes ours there."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from peergrad.averaging import Attribute
from peergrad.dht import AsyncDHT
from peergrad.optim import RunPresence
from peergrad.p2p import PeerId
from peergrad.remote._pipeline._limits import GOING_BACK_SECONDS, LISTING_SECONDS
from peergrad.remote._pipeline._rules._status import ReplicaActivity, ReplicaStatus, Statuses
from peergrad.remote._pipeline._rules._target import Target, choose_target
from peergrad.remote._pipeline._settings import PipelineSettings
from peergrad.utils import MismatchError, ProtocolError, WaitNotice, deserialize, serialize

logger = logging.getLogger("peergrad.remote")

# Their numbers are the version of the pipeline's protocol.
STATUS_ATTRIBUTE, SETTINGS_ATTRIBUTE = "pipeline/1", "stages/1"
TICK_SECONDS = 1.0
_WITHIN_A_PLAN = ReplicaActivity.WORKING, ReplicaActivity.COMMITTING


class _Declared(NamedTuple):
    """A peer says this once: its place in the order of arrival, and its settings."""

    ticket: int
    settings: tuple[tuple[str, str], ...]


class Roster:
    """It belongs to the node's loop, but any thread may read `ours`."""

    def __init__(self, dht: AsyncDHT, settings: PipelineSettings) -> None:
        self.us, self.clock, self.stages = dht.peer_id, dht.node.runtime.clock, len(settings.stages)
        self._run_id = settings.run_id
        self._declared = _Declared(0, tuple(settings.describe().items()))
        digest = hashlib.blake2b(serialize(self._declared.settings), digest_size=16).digest()
        self.presence = RunPresence(dht, settings.run_id, settings.name, digest)
        self.membership = self.presence.membership
        self.changes = self.membership.changes
        self.ours = ReplicaStatus(stage=settings.stage, is_pinned=settings.stage is not None)
        self.failures: dict[int, str] = {}
        """These stages have raised on other peers, which may have gone since."""
        self._statuses = Attribute(STATUS_ATTRIBUTE, self._parse_status)
        self._settings = Attribute(SETTINGS_ATTRIBUTE, _parse_declared)
        self._seen: tuple[object, Statuses] = None, {}
        self._chosen: tuple[Statuses, bool, Target] | None = None
        self._vacant_since: float | None = None

    async def add_attributes(self) -> None:
        """Call it before the presence is opened."""
        self._declared = self._declared._replace(ticket=await self.presence.take_ticket())
        self.membership.add_attribute(self._settings, serialize(tuple(self._declared)))
        self.membership.add_attribute(self._statuses, self.ours.encode())

    @property
    def statuses(self) -> Statuses:
        """It is the same object for as long as nothing has changed."""
        if self._seen[0] != (now := (self._statuses.revision, self._settings.revision)):
            alike = {
                peer: status
                for peer, status in self._statuses.values.items()
                if (declared := self._settings.values.get(peer))
                if declared.settings == self._declared.settings and self._fits(status)
            }
            self._seen = now, dict(sorted((alike | {self.us: self.ours}).items()))
        return self._seen[1]

    def update(self, **changes: Any) -> None:
        if (status := replace(self.ours, **changes)) != self.ours:
            self.ours, self._seen = status, (None, {})
            self.membership.publish(self._statuses, status.encode())

    def enter(self, activity: ReplicaActivity, **changes: Any) -> None:
        """Any move but into a plan or on within it voids the plans that name our serial."""
        serial = self.ours.serial + (activity not in _WITHIN_A_PLAN)
        self.update(activity=activity, serial=serial, **changes)

    async def keep_acknowledging(self) -> NoReturn:
        while True:
            closing = frozenset(peer for peer, each in self.statuses.items() if each.is_closing)
            if closing != self.ours.acknowledged:
                self.update(acknowledged=closing)
            await self.changes.wait()

    def target(self) -> Target:
        statuses, may_go_back = self.statuses, self._may_go_back()
        if (
            self._chosen is None
            or self._chosen[0] is not statuses
            or self._chosen[1] != may_go_back
        ):
            target = choose_target(statuses, self.stages, may_go_back=may_go_back)
            self._chosen = statuses, may_go_back, target
        target = self._chosen[2]
        if not (target.history and (target.vacant or target.abandoned)):
            self._vacant_since = None
        elif self._vacant_since is None:
            self._vacant_since = self.clock()
        return target

    async def wait_until(self, condition: Callable[[], object], what: Callable[[], str]) -> None:
        """Tests the condition at each change and each second, and logs `what` at intervals."""
        with WaitNotice(logger, lambda: f"{self._run_id!r} is waiting: {what()}"):
            while not condition():
                await self.membership.wait_for_change(self.clock() + TICK_SECONDS)

    def describe_vacancy(self, target: Target) -> str:
        """Call it only if some stage is vacant."""
        names = [
            f"stage {each}" + (f" ({self.failures[each]!r})" if each in self.failures else "")
            for each in target.vacant
        ]
        lacking = f"{' and '.join(names)} {'has' if len(names) == 1 else 'have'} no replica"
        if target.history is None:
            return f"{lacking} yet, so start a peer for each"
        text = f"{lacking} at step {target.history.step}"
        if target.fallback is None:
            return f"{text}; the run goes on when a peer brings that state, or a checkpoint of it"
        return f"{text}; unless one comes back soon, all go back to step {target.fallback.step}"

    def require_compatible(self) -> None:
        """Raises if peers with other settings have the better claim to the run's id."""
        declared = {**self._settings.values, self.us: self._declared}
        if self.ours.history is None:
            self._require_a_pipeline(declared)
        counts = Counter(each.settings for each in declared.values())
        if len(counts) == 1:
            return
        statuses = {**self._statuses.values, self.us: self.ours}

        def claim(peer: PeerId) -> tuple[object, ...]:
            history = statuses[peer].history
            work = -1 if history is None else history.samples
            return work, counts[declared[peer].settings], -declared[peer].ticket, peer

        first = max(declared.keys() & statuses.keys(), key=claim)
        ours, theirs = dict(self._declared.settings), dict(declared[first].settings)
        # Peers that train together stay, whoever comes with whatever checkpoint.
        if ours != theirs and not self.target().is_live:
            key = next(each for each in ours | theirs if ours.get(each) != theirs.get(each))
            raise MismatchError(
                f"this peer differs from the run {self._run_id!r}: {key} is {ours.get(key)}, "
                f"not {theirs.get(key)!s:.200}; run the same script on all peers"
            )

    def _require_a_pipeline(self, declared: dict[PeerId, _Declared]) -> None:
        absences = self.presence.absences()
        if absences.silent and len(absences.at_other_versions) == len(absences.silent):
            raise next(iter(absences.at_other_versions.values()))
        others = [peer for peer in self.presence.other_trainers if peer not in declared]
        if others and not any(each.history for each in self.statuses.values()):
            raise MismatchError(
                f"{others[0]} holds the run {self._run_id!r}, and is no pipeline of this version; "
                "use another run_id, or the same peergrad on all peers"
            )

    def _may_go_back(self) -> bool:
        """A holder that the DHT still lists may only be cut off for a moment."""
        if self._vacant_since is None:
            return False
        waited = self.clock() - self._vacant_since
        return waited >= (
            LISTING_SECONDS if self.presence.absences().silent else GOING_BACK_SECONDS
        )

    def _fits(self, status: ReplicaStatus) -> bool:
        return max([status.stage or 0, *status.seconds]) < self.stages

    def _parse_status(self, data: bytes, _: ReplicaStatus | None) -> ReplicaStatus:
        status = ReplicaStatus.decode(data)
        if status.failure and status.stage is not None:
            self.failures[status.stage] = status.failure
        elif status.activity is ReplicaActivity.COMMITTING and status.stage is not None:
            self.failures.pop(status.stage, None)
        return status


def _parse_declared(data: bytes, _: _Declared | None) -> _Declared:
    match deserialize(data):
        case [int(ticket), tuple(pairs)] if all(map(_is_pair_of_texts, pairs)):
            return _Declared(ticket, pairs)
    raise ProtocolError("its settings are malformed")


def _is_pair_of_texts(pair: object) -> bool:
    return isinstance(pair, tuple) and list(map(type, pair)) == [str, str]
