"""A round's traffic puts a floor under the estimate of the bandwidth."""

from peergrad.averaging._allreduce._bandwidth import (
    HEAD_START_BYTES,
    BandwidthEstimator,
    sustained_rate,
)


def test_a_slow_start_cannot_rate_a_link_below_what_the_round_carried():
    bandwidth, floor = (
        BandwidthEstimator(),
        sustained_rate(3 * HEAD_START_BYTES + 10**7, 3, seconds=0.5),
    )
    bandwidth.update(up=[1e6] * 3, down=[9e6] * 3, floor=floor)
    assert bandwidth.estimate == floor == 2e7


def test_what_may_have_arrived_before_the_round_shows_no_rate():
    assert sustained_rate(3 * HEAD_START_BYTES, 3, seconds=0.001) == 0
