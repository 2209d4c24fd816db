"""Keeps this peer's bulletin, and streams it to observers. With none, nothing is sent."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

from peergrad.optim._local._updates import MAX_SAMPLES_PER_PEER, Round
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._telemetry import _wire_pb2 as wire
from peergrad.optim._telemetry._bulletin import (
    MAX_ROUNDS,
    MAX_VALUES,
    RoundReport,
    StageReport,
    sign,
)
from peergrad.p2p import AsyncNode, PeerId, Service, rpc
from peergrad.utils import UsageError, wait_at_most

INTERVAL_SECONDS = 0.5
# The observers get this long to take the last step, which `close()` often follows at once.
FAREWELL_SECONDS = 1.0


class _Mean(NamedTuple):
    """It sums what was published under one name at one step."""

    step: int
    total: float = 0.0
    calls: int = 0


class BulletinDraft:
    """The training thread replaces its records and never changes them, so the loop may read."""

    def __init__(self, us: PeerId, name: str | None, min_peers: int = 1) -> None:
        self._us = us
        self._name = name
        self._min_peers = min_peers
        self._means: Mapping[str, _Mean] = {}
        self._contributed_samples = 0
        self.finished = False
        self.describe_stage: Callable[[], StageReport] | None = None
        self.rounds: tuple[wire.RoundReport, ...] = ()

    def add_values(self, values: Mapping[str, float], step: int) -> None:
        means = dict(self._means)
        for name, value in values.items():
            mean = means[name] if name in means and means[name].step == step else _Mean(step)
            means[name] = _Mean(step, mean.total + value, mean.calls + 1)
        if len(means) > MAX_VALUES:
            raise UsageError(f"a peer can publish values under at most {MAX_VALUES} names")
        self._means = means

    def add_round(self, update: Round) -> None:
        result = update.result
        ours = min(int(result.weights.get(self._us, 0)), MAX_SAMPLES_PER_PEER)
        if update.is_replayed:
            self._contributed_samples += ours
            return
        report = RoundReport(
            step=update.history.step,
            id=result.id,
            samples=update.samples,
            contributors=len(result.weights),
            own_samples=ours,
            excluded=result.excluded,
            attempts=result.attempts,
            seconds=result.seconds,
            bytes_sent=result.bytes_sent,
            bytes_received=result.bytes_received,
        )
        self.add_report(report)

    def add_report(self, report: RoundReport) -> None:
        self._contributed_samples += report.own_samples
        excluded = {str(peer): reason for peer, reason in report.excluded.items()}
        fields: dict[str, Any] = {**vars(report), "excluded": excluded}
        self.rounds = (*self.rounds, wire.RoundReport(**fields))[-MAX_ROUNDS:]

    def without_rounds(self) -> wire.Bulletin:
        return wire.Bulletin(
            name=self._name,
            min_peers=self._min_peers,
            finished=self.finished,
            pipeline=self.describe_stage and wire.StageReport(**vars(self.describe_stage())),
            values={name: mean.total / mean.calls for name, mean in self._means.items()},
            contributed_samples=self._contributed_samples,
        )


class Publisher(Service, protocol="/peergrad/bulletins/1"):
    """It signs the draft, and streams it to each observer that asks."""

    def __init__(
        self, node: AsyncNode, run_id: str, membership: RunMembership, draft: BulletinDraft
    ) -> None:
        self._node = node
        self._run_id = run_id
        self._membership = membership
        self._draft = draft
        self._is_serving = False
        self._closing = asyncio.Event()
        self._farewells: set[asyncio.Future[None]] = set()

    def open(self) -> None:
        self._node.serve(self, namespace=self._run_id)
        self._is_serving = True

    async def close(self) -> None:
        self._closing.set()
        if self._farewells:
            await asyncio.wait(self._farewells, timeout=FAREWELL_SECONDS)
        if self._is_serving:
            await self._node.stop_serving(self, namespace=self._run_id)

    @rpc
    async def follow(self, request: wire.Empty) -> AsyncIterator[wire.SignedBulletin]:
        """Yields the bulletin now, and whenever it has changed, a few times a second at most."""
        self._farewells.add(farewell := asyncio.get_running_loop().create_future())
        told: tuple[bytes, set[str]] = b"?", set()
        try:
            while True:
                is_last, rounds = self._closing.is_set(), self._draft.rounds
                bulletin, others = self._draft.without_rounds(), self._membership.view.compatible
                bulletin.relayed_links = sum(map(self._node.is_relayed, others))
                # They are compared as bytes, in which a NaN equals itself.
                news = bulletin.SerializeToString(deterministic=True), {each.id for each in rounds}
                if news != told:
                    bulletin.rounds.extend(each for each in rounds if each.id not in told[1])
                    yield sign(bulletin, self._node.identity, self._run_id)
                    told = news
                if is_last:
                    return
                await wait_at_most(INTERVAL_SECONDS, self._closing.wait())
        finally:
            self._farewells.remove(farewell)
            farewell.set_result(None)
