"""The demo fails unless it did what it claims, and claims no more."""

from dataclasses import replace

import pytest

from peergrad.demo._messages import PeerOutcome
from peergrad.demo._verdict import DemoFailedError, DemoResult, conclude

OUTCOME = PeerOutcome(peer_id="", digest="a", loss_before=5, loss_after=2, sample="", bytes_sent=0)


def result_of(*outcomes, kills=0, **others):
    return DemoResult(
        outcomes=dict(enumerate(outcomes, start=1)), kills=kills, other_digests=others
    )


def test_differing_digests_or_a_loss_that_did_not_fall_fail_the_run():
    with pytest.raises(DemoFailedError, match="different weights"):
        conclude(result_of(OUTCOME, replace(OUTCOME, digest="b")))
    with pytest.raises(DemoFailedError, match="different weights"):
        conclude(result_of(OUTCOME, guest="b"))
    for loss in (5, float("nan")):
        with pytest.raises(DemoFailedError, match="did not fall"):
            conclude(result_of(replace(OUTCOME, loss_after=loss)))


def test_the_closing_line_claims_only_the_kills_that_there_were():
    assert "killed" not in conclude(result_of(OUTCOME, OUTCOME))
    assert conclude(result_of(OUTCOME, kills=1)).startswith("1 peer was killed and replaced")
    assert conclude(result_of(OUTCOME, kills=7)).startswith("7 peers were killed and replaced")
