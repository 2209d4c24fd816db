"""Trainers behind NATs, across a partition and on a saturated link."""

import pytest

pytestmark = pytest.mark.namespaces

MODEL_BYTES = 4 * 100_000


def test_trainers_behind_nats_that_keep_ports_train_directly_and_a_third_joins_late(
    start_swarm, train_as_one
):
    swarm = start_swarm()
    peers = [swarm.join(nat="preserving") for _ in range(2)]
    assert [peer.reachability() for peer in peers] == ["relayed"] * 2
    for peer in peers:
        peer.train(min_peers=2)
    last = train_as_one(peers)[-1]

    peers.append(swarm.join(nat="preserving"))
    assert peers[-1].train(min_peers=2) >= last["step"]
    assert all(step["bytes_sent"] >= MODEL_BYTES for step in train_as_one(peers))
    assert 0 < swarm.seed.relay_usage()["bytes_relayed"] < MODEL_BYTES / 4
    assert not any(peers[0].is_relayed(other.id) for other in peers[1:])


def test_trainers_behind_nats_that_randomise_ports_train_by_relay_and_outlive_one(
    start_swarm, train_as_one
):
    swarm = start_swarm()
    relays = [swarm.seed, swarm.join()]
    peers = [swarm.join(nat="randomising") for _ in range(2)]
    for peer in peers:
        peer.wait_for_relays(2)
        peer.train(min_peers=2)
    train_as_one(peers)
    assert peers[0].is_relayed(peers[1].id)
    spare, busy = sorted(relays, key=lambda relay: relay.relay_usage()["bytes_relayed"])
    assert busy.relay_usage()["bytes_relayed"] > 2 * MODEL_BYTES

    busy.kill()
    before = spare.relay_usage()["bytes_relayed"]
    last = train_as_one(peers)[-1]
    assert spare.relay_usage()["bytes_relayed"] > before + 2 * MODEL_BYTES

    peers.append(swarm.start(swarm.internet.add_host(nat="randomising"), spare.addresses()))
    assert peers[-1].train(min_peers=2) >= last["step"]
    train_as_one(peers)


def test_a_partition_heals_into_one_history(start_swarm, train_as_one):
    swarm = start_swarm()
    near = [swarm.join(nat="preserving")]
    far = [swarm.join(), swarm.join(nat="preserving")]
    for peer in near + far:
        peer.train()
    train_as_one(near + far)

    swarm.internet.partition([swarm.seed.host, near[0].host], [peer.host for peer in far])
    apart = max(train_as_one(side)[-1]["step"] for side in (near, far))
    ours, theirs = (
        {each["digest"] for each in side[0].steps(apart) if each["step"] == apart}
        for side in (near, far)
    )
    assert ours != theirs

    swarm.internet.heal()
    train_as_one(near + far)


def test_two_trainers_that_cannot_reach_each_other_train_through_a_third(start_swarm, train_as_one):
    swarm = start_swarm()
    peers = [swarm.join() for _ in range(3)]
    for peer in peers:
        peer.train(min_peers=2)
    train_as_one(peers)
    swarm.internet.partition([peers[0].host], [peers[1].host])
    train_as_one(peers, steps=5)
    assert peers[0].is_relayed(peers[1].id)


def test_trainers_behind_nats_punch_subflows_through_a_lossy_path(start_swarm, train_as_one):
    swarm = start_swarm(round_trip=0.05)
    link = {"nat": "preserving", "megabits": 50, "loss": 0.005, "congestion_control": "cubic"}
    peers = [swarm.join(**link) for _ in range(2)]
    for peer in peers:
        peer.train(values=2_000_000, min_peers=2)
    train_as_one(peers, steps=3)
    direct = peers[0].host.run(f"ss -Htn state established dst {peers[1].host.public_ip}")
    assert len(direct.splitlines()) > 4
    assert swarm.seed.relay_usage()["bytes_relayed"] < MODEL_BYTES


def test_a_trainer_whose_nat_gets_a_new_address_comes_back(start_swarm, train_as_one):
    swarm = start_swarm()
    peers = [swarm.join(nat="preserving") for _ in range(2)]
    for peer in peers:
        peer.train(min_peers=2)
    train_as_one(peers)
    peers[0].host.renumber()
    train_as_one(peers)


def test_a_saturated_link_with_a_deep_queue_excludes_nobody(start_swarm, train_as_one):
    """Each round fills the link for longer than a peer may be silent. Cubic fills queues too."""
    swarm = start_swarm()
    slow = {"megabits": 5, "queue_seconds": 10, "nat": "preserving"}
    peers = [swarm.join(congestion_control="cubic", **link) for link in (slow, {}, {})]
    for peer in reversed(peers):
        peer.train(values=1_000_000, min_peers=3)
    last = train_as_one(peers, steps=2)[-1]
    for peer in peers:
        assert {(len(each["members"]), each["attempts"]) for each in peer.steps(last["step"])} == {
            (3, 1)
        }
