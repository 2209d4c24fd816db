"""This module gathers all that the monitor has seen of a run."""

import logging
from collections.abc import Callable

from peergrad.monitor._peers import ObservedPeers
from peergrad.monitor._report import RunReport
from peergrad.monitor._rounds import ObservedRounds
from peergrad.monitor._throughput import ThroughputMeter
from peergrad.monitor._time_series import TimePoint, TimeSeries
from peergrad.optim import Bulletin, RunStatus
from peergrad.p2p import PeerId
from peergrad.utils import Runtime

logger = logging.getLogger("peergrad.monitor")


class RunRecorder:
    """Turns the run's status and its peers' bulletins into reports and a time series."""

    def __init__(self, run_id: str, runtime: Runtime, is_relayed: Callable[[PeerId], bool]) -> None:
        self.history = TimeSeries()
        self._run_id = run_id
        self._runtime = runtime
        self._peers = ObservedPeers(is_relayed)
        self._rounds = ObservedRounds()
        self._throughput = ThroughputMeter()
        self._step = self._total_samples = 0
        self._logged_peers: int | None = None

    def add(self, bulletin: Bulletin) -> None:
        samples = 0
        for report in bulletin.rounds:
            samples += report.samples if report.step > self._rounds.latest_step else 0
            self._rounds.add(bulletin.peer_id, report)
        # A peer's first bulletin tells of rounds that ended at times unknown.
        if samples and self._peers.has_heard_from(bulletin.peer_id):
            self._throughput.add(samples, self._runtime.clock())
        self._peers.add(bulletin)

    def sample(self, status: RunStatus) -> None:
        """Adds the present to the history."""
        self._update(status)
        if len(status.peers) != self._logged_peers:
            self._logged_peers = len(status.peers)
            logger.info("peers in the run %r: %d", self._run_id, self._logged_peers)
        throughput = {"samples_per_second": status.samples_per_second}
        if (counted := self._counted_rate(status)) is not None:
            throughput["counted_samples_per_second"] = counted
        self.history.add(
            TimePoint(
                time=self._runtime.wall_clock(),
                global_step=self._step,
                throughput=throughput,
                values=self._peers.mean_values(),
            )
        )

    def report(self, status: RunStatus) -> RunReport:
        self._update(status)
        return RunReport(
            run_id=self._run_id,
            global_step=self._step,
            total_samples=self._total_samples,
            samples=status.samples,
            target_samples=status.target_samples,
            seconds_to_next_step=status.seconds_to_next_step,
            samples_per_second=status.samples_per_second,
            counted_samples_per_second=self._counted_rate(status),
            values=self._peers.mean_values(),
            peers=self._peers.list_peers(),
            rounds=self._rounds.list_rounds(),
            exclusions=self._rounds.list_exclusions(self._peers.name_of),
            totals=self._rounds.totals,
        )

    def _update(self, status: RunStatus) -> None:
        self._peers.update(status.peers)
        if any(peer.activity != "joining" for peer in status.peers.values()):
            if status.step < self._step:
                self._rounds.rewind(status.step)
            self._step, self._total_samples = status.step, status.total_samples
        else:  # The trainers have gone, perhaps with steps made since we last looked.
            for each in reversed(self._rounds.list_rounds()):
                if each.step > self._step:
                    self._step, self._total_samples = each.step, self._total_samples + each.samples

    def _counted_rate(self, status: RunStatus) -> float | None:
        return self._throughput.rate(self._runtime.clock()) if status.peers else 0.0
