"""A round's traffic puts a floor under the estimate of the bandwidth."""

import torch

from peergrad.averaging import Averager
from peergrad.averaging._allreduce._bandwidth import (
    EARLY_BYTES,
    BandwidthEstimator,
    sustained_rate,
)
from peergrad.dht import DHT


def test_a_slow_start_cannot_rate_a_link_below_what_the_round_carried():
    bandwidth, floor = (
        BandwidthEstimator(),
        sustained_rate(3 * EARLY_BYTES + 10**7, 3, seconds=0.5),
    )
    bandwidth.update(up=[1e6] * 3, down=[9e6] * 3, floor=floor)
    assert bandwidth.estimate == floor == 2e7


def test_what_may_have_arrived_before_the_round_shows_no_rate():
    assert sustained_rate(3 * EARLY_BYTES, 3, seconds=0.001) == 0


def test_peers_on_loopback_ask_for_no_probe():
    with DHT() as dht, Averager(dht, "test") as averager:
        core = averager._core
        core._bandwidth.update(up=[1e6], down=[1e6])
        call = core.check_call([torch.ones(1)], {})
        assert core._bandwidth.wants_probe
        assert not core._search_for(call.matchmaking, b"", 1).offer.wants_probe
