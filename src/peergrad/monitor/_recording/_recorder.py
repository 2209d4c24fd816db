"""This module gathers all that the monitor has seen of a run."""

import logging
from collections.abc import Callable
from dataclasses import replace

from peergrad.monitor._recording._diagnosis import Diagnosis, Diagnostician, other_runs
from peergrad.monitor._recording._inquiry import Inquiry
from peergrad.monitor._recording._peers import ObservedPeers
from peergrad.monitor._recording._rounds import ObservedRounds
from peergrad.monitor._recording._stages import bottleneck_of
from peergrad.monitor._recording._throughput import ThroughputMeter
from peergrad.monitor._recording._time_series import SavedCharts, TimePoint, TimeSeries
from peergrad.monitor._report import RunReport, RunState
from peergrad.optim import Bulletin, RunListing, RunStatus
from peergrad.p2p import PeerId
from peergrad.utils import Runtime

logger = logging.getLogger("peergrad.monitor")

MAX_OTHER_RUNS = 32
# In these states there is nothing to measure, and the charts must not fill up with that.
UNCHARTED = RunState.NOT_BEGUN, RunState.FINISHED, RunState.UNKNOWN


class RunRecorder:
    """Turns the run's status and its peers' bulletins into reports and a time series."""

    def __init__(
        self,
        run_id: str,
        runtime: Runtime,
        is_relayed: Callable[[PeerId], bool],
        saved: SavedCharts | None = None,
    ) -> None:
        saved = saved or SavedCharts()
        self.history = TimeSeries(saved.points, saved.samples_per_point)
        self.history.add_gap()
        self._run_id = run_id
        self._runtime = runtime
        self._peers = ObservedPeers(is_relayed)
        self._rounds = ObservedRounds()
        self._throughput = ThroughputMeter()
        self._step, self._total_samples = saved.global_step, saved.total_samples
        self._finished = saved.finished
        self._step_before_rewind = 0
        self._listing: RunListing | None = None
        """The swarm has listed this since we last heard a peer of the run."""
        self._diagnostician = Diagnostician(run_id, self._peers.name_of)
        self._diagnosis = Diagnosis(RunState.UNKNOWN, "Unknown: the monitor has only just started.")
        self._since = runtime.wall_clock()
        self._other_runs: list[str] = []

    def add(self, bulletin: Bulletin) -> None:
        samples = 0
        for report in bulletin.rounds:
            samples += report.samples if report.step > self._rounds.latest_step else 0
            self._rounds.add(bulletin.peer_id, report)
        # A peer's first bulletin tells of rounds that ended at times unknown.
        if samples and self._peers.has_heard_from(bulletin.peer_id):
            self._throughput.add(samples, self._runtime.clock())
        self._peers.add(bulletin)
        self._finished |= bulletin.finished  # Its status may have come and gone between samples.

    def add_inquiry(self, inquiry: Inquiry) -> None:
        """Call it only if no peer of the run has been heard since the inquiry began."""
        # The run may have gone on or ended while we were not looking.
        listing = inquiry.runs.get(self._run_id)
        if listing is not None and self._is_outdated_by(listing):
            self._step, self._total_samples = listing.step, listing.total_samples
            self._finished = listing.finished
        self._listing = listing or self._listing
        self._other_runs = other_runs(self._run_id, inquiry)[:MAX_OTHER_RUNS]
        now, step, finished = self._runtime.clock(), self._step, self._finished
        self._note(self._diagnostician.of_absent_run(inquiry, now, step=step, finished=finished))

    def sample(self, status: RunStatus) -> None:
        """Judges the present, and adds it to the history."""
        self._update(status)
        if status.peers:
            self._other_runs, self._listing = [], None
            diagnosis = self._diagnostician.of_live_run(
                status,
                self._runtime.clock(),
                min_peers=self._peers.min_peers(),
                round_seconds=self._rounds.longest_seconds,
                stages=self._peers.list_stages(),
            )
            if diagnosis.state is RunState.TRAINING and self._step < self._step_before_rewind:
                addition = f" The run has gone back from step {self._step_before_rewind:,}."
                diagnosis = replace(diagnosis, text=diagnosis.text + addition)
            self._note(diagnosis)
        if self._diagnosis.state in UNCHARTED:
            self.history.add_gap()
            return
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
        stages = self._peers.list_stages()
        return RunReport(
            run_id=self._run_id,
            state=self._diagnosis.state,
            state_text=self._diagnosis.text,
            state_since=self._since,
            stalled_on=sorted(map(str, self._diagnosis.stalled_on)),
            other_runs=self._other_runs,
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
            stages=stages,
            bottleneck=bottleneck_of(stages),
        )

    def is_pipeline(self) -> bool:
        return bool(self._peers.list_stages())

    def charts(self) -> SavedCharts:
        return SavedCharts(
            points=self.history.list_points(),
            samples_per_point=self.history.samples_per_point,
            global_step=self._step,
            total_samples=self._total_samples,
            finished=self._finished,
        )

    def _is_outdated_by(self, listing: RunListing) -> bool:
        """An end that we know only from our folder may be that of an earlier run of this id."""
        if listing.step > self._step:
            return True
        if not self._peers.list_peers():
            return listing.finished or self._finished
        # We may have seen the run go on past an end that is still listed, but not past a new one.
        is_new = self._listing is not None and listing != self._listing
        return listing.finished and (listing.step == self._step or is_new)

    def _note(self, diagnosis: Diagnosis) -> None:
        if diagnosis.text != self._diagnosis.text:
            logger.info("%r: %s", self._run_id, diagnosis.text)
        if diagnosis.state is not self._diagnosis.state:
            self._since = self._runtime.wall_clock() - diagnosis.lasted
        self._diagnosis = diagnosis

    def _update(self, status: RunStatus) -> None:
        self._peers.update(status.peers)
        if any(peer.activity != "joining" for peer in status.peers.values()):
            if status.step < self._step:
                self._rounds.rewind(status.step)
                furthest = max(self._step_before_rewind, self._step)
                self._step_before_rewind = 0 if self._finished else furthest
            self._step, self._total_samples = status.step, status.total_samples
            self._finished = status.finished
        else:  # The trainers have gone, perhaps with steps made since we last looked.
            for each in reversed(self._rounds.list_rounds()):
                if each.step > self._step:
                    self._step, self._total_samples = each.step, self._total_samples + each.samples

    def _counted_rate(self, status: RunStatus) -> float | None:
        if self._diagnosis.state is RunState.UNKNOWN and not status.peers:
            return None
        return self._throughput.rate(self._runtime.clock()) if status.peers else 0.0
