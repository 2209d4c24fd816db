"""Puts the stages of a pipeline together from what their replicas say."""

from collections.abc import Mapping, Sequence

from peergrad.monitor._report import StageEntry
from peergrad.optim import PeerStatus, StageReport
from peergrad.p2p import PeerId


def list_stages(
    reports: Mapping[PeerId, StageReport], statuses: Mapping[PeerId, PeerStatus]
) -> list[StageEntry]:
    """Returns nothing unless the run is a pipeline."""
    count = max((each.stages for each in reports.values()), default=0)
    return [_describe(index, reports, statuses) for index in range(count)]


def bottleneck_of(stages: Sequence[StageEntry]) -> int | None:
    """Returns the stage that can pass the fewest micro-batches, once all have been timed."""
    capacities = {each.index: each.batches_per_second for each in stages if each.batches_per_second}
    is_known = len(capacities) == len(stages)
    return min(capacities, key=capacities.__getitem__, default=None) if is_known else None


def _describe(
    index: int, reports: Mapping[PeerId, StageReport], statuses: Mapping[PeerId, PeerStatus]
) -> StageEntry:
    peers = {peer: each for peer, each in sorted(reports.items()) if each.stage == index}
    replicas = {peer: each for peer, each in peers.items() if statuses[peer].activity != "joining"}
    timed = [each for each in replicas.values() if each.seconds_per_batch]
    # A replica that has fallen behind may be all that is left, and only the peers can tell.
    is_vacant = not replicas or all(index in e.vacant for e in reports.values() if not e.is_paused)
    return StageEntry(
        index=index,
        replicas=list(map(str, replicas)),
        loading=[str(peer) for peer in peers if peer not in replicas],
        is_vacant=is_vacant and any(index in each.vacant for each in reports.values()),
        is_paused=bool(replicas) and all(each.is_paused for each in replicas.values()),
        queued=sum(each.queued for each in replicas.values()),
        batches_per_second=sum(1 / each.seconds_per_batch for each in timed) or None,
        utilization=sum(each.utilization for each in timed) / len(timed) if timed else None,
    )
