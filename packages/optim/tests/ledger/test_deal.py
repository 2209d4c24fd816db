"""The deal and its parts, with no peers."""

import itertools
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.optim._ledger._deal import MAX_REDEALS, Deal, LeaseReport
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._ledger import Ledger, Metric, Proposal
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.utils import ProtocolError, deserialize, serialize

SETS = st.frozensets(st.integers(0, 30))


def of(members):
    intervals = NOTHING
    for each in members:
        intervals |= Intervals.span(each, each + 1)
    return intervals


def members(intervals):
    return {each for run in intervals for each in run}


@given(SETS, SETS, st.integers(0, 40))
def test_intervals_act_as_sets_do(one, other, count):
    assert members(of(one)) == one
    assert (of(one) | of(other), of(one) & of(other)) == (of(one | other), of(one & other))
    assert (of(one) - of(other), of(one) <= of(other)) == (of(one - other), one <= other)
    assert (of(one).size, of(one).first(count)) == (len(one), of(sorted(one)[:count]))
    assert Intervals.from_tree(of(one).to_tree()) == of(one)


@pytest.mark.parametrize("tree", [None, [1], [2, 1], [0, 1, 1, 2], [-1, 2], [0, 2**63], [0, 1.0]])
def test_malformed_intervals_are_refused(tree):
    with pytest.raises(ProtocolError):
        Intervals.from_tree(tree)


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 1000, 4097])
def test_each_epoch_is_a_permutation(length):
    schedule = DataSchedule(length=length, seed=3)
    order = schedule.indices(0, 0, length)
    assert sorted(order) == list(range(length))
    assert schedule.indices(0, length // 2, length) == order[length // 2 :]
    if length > 3:
        other_seed = DataSchedule(length=length, seed=4).indices(0, 0, length)
        assert len({tuple(order), tuple(other_seed), tuple(schedule.indices(1, 0, length))}) == 3


def test_neighbouring_places_have_unrelated_samples():
    order = DataSchedule(length=10**9).indices(0, 0, 4000)
    rises = sum(one < other for one, other in itertools.pairwise(order))
    assert 1900 < rises < 2100
    assert len({each // 10**7 for each in order}) == 100


def test_a_deal_of_a_billion_samples_stays_small_through_churn():
    random, schedule = Random(0), DataSchedule(length=10**9, epochs=3)
    deal, peers, sizes = Deal.of(schedule), [f"peer {each}" for each in range(16)], []
    for number in range(600):
        peers[random.randrange(16)] = f"peer {16 + number}"
        gone = tuple(deal.leases.keys() - peers)
        reports = {
            peer: LeaseReport(
                schedule=schedule,
                used=deal.lease_of(peer).first(random.randrange(1, 9) * 32),
                wanted=768,
                granule=32,
                gone=gone,
            )
            for peer in peers
        }
        deal = deal.after(reports, peers)
        sizes.append(len(serialize(deal.to_tree())))
    assert max(sizes) < 1500
    assert deal.leases.keys() == set(peers)
    assert Deal.from_tree(deserialize(serialize(deal.to_tree()))) == deal


@pytest.mark.parametrize("how", ["dropped", "used"], ids=["by its peer", "by the round"])
def test_a_dropped_batch_goes_to_another_peer_and_at_last_is_skipped(how):
    schedule = DataSchedule(length=100)
    deal, batch, holders = Deal.of(schedule), Intervals.span(0, 4), []
    for _ in range(MAX_REDEALS + 2):
        reports = {
            peer: LeaseReport(
                schedule=schedule, wanted=8 + len(holders) * 4, **{how: deal.lease_of(peer) & batch}
            )
            for peer in "ab"
        }
        deal = deal.after(reports, ())
        holders.append([peer for peer in "ab" if batch <= deal.lease_of(peer)])
    assert holders == [["a"], ["b"], ["a"], ["b"], []]
    assert (deal.skipped, deal.skipped_count, any(deal.drops)) == (batch, 4, False)


def test_an_absent_peer_keeps_its_lease_until_it_has_gone_or_little_is_left():
    schedule = DataSchedule(length=100)
    wish = LeaseReport(schedule=schedule, wanted=10)
    deal = Deal.of(schedule).after({"a": wish, "b": wish, "c": wish}, ())
    missing = LeaseReport(schedule=schedule, wanted=10, gone=("c",))
    assert deal.after({"a": missing, "b": wish}, ()).lease_of("c").size == 10
    assert not deal.after({"a": missing, "b": missing}, ()).lease_of("c")
    greedy = LeaseReport(schedule=schedule, wanted=200, weight=3)
    slow = LeaseReport(schedule=schedule, wanted=200)
    leases = deal.after({"a": greedy, "b": slow}, ()).leases
    assert {peer: each.size for peer, each in leases.items()} == {"a": 75, "b": 25}


def test_a_metric_counts_once_for_each_step_that_it_was_measured_at():
    values = {"a": Metric(5, 1.0), "b": Metric(5, 2.0), "c": Metric(4, 9.0)}
    proposals = {peer: Proposal(metric=each) for peer, each in values.items()}
    assert Ledger().after(proposals, ()).metric is None
    ledger = Ledger().after(proposals, ["a"])
    assert ledger.metric == Metric(5, 1.5)
    assert ledger.after({"d": Proposal(metric=Metric(5, 7.0))}, ["d"]) == ledger


@pytest.mark.parametrize(
    "tree", [None, [], [1, True, True, 0, [], None], [1, True, True, 0, None, ["step", 1.0]]]
)
def test_a_malformed_proposal_is_blank(tree):
    assert Proposal.from_tree(tree) == Proposal()
