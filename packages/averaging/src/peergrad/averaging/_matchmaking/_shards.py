"""A member's bandwidth decides its share, which is the relative size of its shard."""

import math
import statistics
from collections.abc import Sequence

from peergrad.averaging._matchmaking._wire_pb2 import Offer

# Measurements are rough, so those within this factor of each other may count as equal.
MEASUREMENT_TOLERANCE = 2.0
# If they are not all so close, a gap of this factor between two sets them apart too.
MEASUREMENT_GAP = 1.5


def reduces(offer: Offer) -> bool:
    return not offer.HasField("bandwidth") or offer.bandwidth > 0


def shares_of(offers: Sequence[Offer]) -> list[float]:
    """An unknown bandwidth counts as the mean of the known ones."""
    best = max(offer.bandwidth for offer in offers)
    levels = _levels([offer.bandwidth for offer in offers if offer.measured and offer.bandwidth])
    known = [
        levels.get(offer.bandwidth, 0) if offer.measured else offer.bandwidth for offer in offers
    ]
    known = [each / best if each else 0 for each in known]
    usual = statistics.fmean([each for each in known if each] or [1])
    return water_fill(
        [
            each if offer.HasField("bandwidth") else usual
            for each, offer in zip(known, offers, strict=True)
        ]
    )


def water_fill(bandwidths: Sequence[float]) -> list[float]:
    """Returns the shares, adding up to 1, with which the slowest member finishes soonest.

    Among n members, one with the share f moves 1 + (n - 2) f times the tensors' size each way.
    Those that reduce anything all finish at the same time t, so f = (t b - 1) / (n - 2).
    """
    extra = len(bandwidths) - 2
    usable = sorted(each for each in bandwidths if each > 0)
    if extra <= 0:
        return [(each > 0) / len(usable) for each in bandwidths]
    while (time := (extra + len(usable)) / sum(usable)) * usable[0] < 1:
        del usable[0]  # It needs longer than that for its own values alone.
    return [max(time * each - 1, 0) / extra for each in bandwidths]


def _levels(measured: Sequence[float]) -> dict[float, float]:
    """Sorts measurements into clusters, and maps each to the highest of its cluster."""
    rates = sorted(measured, reverse=True)
    are_alike = not rates or rates[-1] * MEASUREMENT_TOLERANCE >= rates[0]
    levels: dict[float, float] = {}
    level = last = math.inf
    for rate in rates:
        has_gap = rate * MEASUREMENT_GAP < last and not are_alike
        if has_gap or rate * MEASUREMENT_TOLERANCE < level:
            level = rate
        levels[rate], last = level, rate
    return levels
