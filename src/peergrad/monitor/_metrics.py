"""Renders Prometheus's metrics. docs/reference/monitor-routes.md lists them, and they must stay."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from peergrad.monitor._report import RunReport, RunState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
ACTIVITIES = ("training", "helping", "joining", "behind")

# By the field that each comes from.
RUN_GAUGES = {
    "global_step": "The run's latest step.",
    "total_samples": "Samples behind all steps.",
    "samples": "Samples toward the next step.",
    "target_samples": "Samples that the next step needs.",
    "seconds_to_next_step": "Until the target is reached.",
    "samples_per_second": "Of all trainers, while they compute.",
    "counted_samples_per_second": "That rounds have counted, waiting included.",
}
PEER_GAUGES = {
    "samples_per_second": "Of one peer, while it computes.",
    "contributed_samples": "That rounds have counted, since the peer started.",
    "relayed": "Whether a relay carries any of the peer's links.",
}
STAGE_GAUGES = {
    "queued": "Micro-batches that wait for a pass.",
    "batches_per_second": "That the stage's replicas could pass together.",
    "utilization": "The part of the last step that they spent in passes.",
}
COUNTERS = {
    "rounds": "Rounds that the monitor has heard of.",
    "bytes_sent": "Tensor data that all members sent in those rounds.",
    "exclusions": "Times that those rounds left a peer out.",
}


def render_metrics(report: RunReport) -> bytes:
    registry = CollectorRegistry()
    registry.register(_ReportCollector(report))
    return generate_latest(registry)


class _ReportCollector(Collector):
    """Gives Prometheus's registry the metrics of one report."""

    def __init__(self, report: RunReport) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        yield from _of_run(self._report)
        yield from _of_peers(self._report)
        if self._report.stages:
            yield from _of_stages(self._report)


def _of_run(report: RunReport) -> Iterator[Metric]:
    yield _gauge("run_info", "Names the run.", {(report.run_id,): 1}, "run_id")
    states = {(each.value,): each is report.state for each in RunState}
    yield _gauge("run_state", "It is 1 for the state that the run is in.", states, "state")
    since = {(): report.state_since}
    yield _gauge("run_state_since_timestamp_seconds", "When that state began.", since)
    for name, text in RUN_GAUGES.items():
        yield _gauge(name, text, {(): getattr(report, name)})
    for name, text in COUNTERS.items():
        yield CounterMetricFamily(f"peergrad_{name}", text, getattr(report.totals, name))
    values = {(name,): value for name, value in report.values.items()}
    yield _gauge("value", "The mean of what the peers publish.", values, "name")
    phases = {(phase,): at for last in report.rounds[:1] for phase, at in last.seconds.items()}
    yield _gauge("round_seconds", "Of the latest round, as its members' mean.", phases, "phase")
    if saved := report.checkpoints:
        yield _gauge("checkpoint_step", "Of the latest checkpoint.", {(): saved.step})
        yield _gauge("checkpoint_failing", "Whether the last try failed.", {(): bool(saved.error)})


def _of_peers(report: RunReport) -> Iterator[Metric]:
    peers = [peer for peer in report.peers if peer.activity != "gone"]
    counts = {(each,): sum(peer.activity == each for peer in peers) for each in ACTIVITIES}
    yield _gauge("peers", "Trainers and helpers.", counts, "activity")
    for name, text in PEER_GAUGES.items():
        figures = {(peer.id, peer.name or ""): getattr(peer, name) for peer in peers}
        yield _gauge(f"peer_{name}", text, figures, "peer_id", "peer_name")
    values = {
        (peer.id, peer.name or "", name): value
        for peer in peers
        for name, value in peer.values.items()
    }
    yield _gauge("peer_value", "What one peer publishes.", values, "peer_id", "peer_name", "name")


def _of_stages(report: RunReport) -> Iterator[Metric]:
    stages = {(str(each.index),): each for each in report.stages}
    replicas = {key: 0 if each.is_vacant else len(each.replicas) for key, each in stages.items()}
    yield _gauge("stage_replicas", "The peers that hold a pipeline's stage.", replicas, "stage")
    for name, text in STAGE_GAUGES.items():
        figures = {key: getattr(each, name) for key, each in stages.items()}
        yield _gauge(f"stage_{name}", text, figures, "stage")


def _gauge(
    name: str, text: str, figures: Mapping[Any, float | None], *labels: str
) -> GaugeMetricFamily:
    """`figures` has a tuple of the labels' values as each key. What is unknown is left out."""
    gauge = GaugeMetricFamily(f"peergrad_{name}", text, labels=labels)
    for key, figure in figures.items():
        if figure is not None:
            gauge.add_metric(key, figure)
    return gauge
