"""How nodes find their way to each other, with no training."""

import pytest

pytestmark = pytest.mark.namespaces


def test_a_public_node_announces_only_the_address_that_was_dialled(start_swarm):
    peer = start_swarm().join()
    assert peer.reachability() == "direct"
    assert [each.split("/")[2] for each in peer.addresses()] == [peer.host.ip]


def test_a_swarm_works_over_ipv6_alone(start_swarm):
    swarm = start_swarm(seed_listens="[::]:4001")
    one, other = swarm.join(), swarm.join()
    assert [each.split("/")[2] for each in one.addresses()] == [one.host.ipv6]
    assert not other.is_relayed(one.id)


@pytest.mark.parametrize(("family", "listen"), [("ip", "0.0.0.0:4001"), ("ipv6", "[::]:4001")])
def test_a_seeds_name_may_stand_for_either_kind_of_address(start_swarm, tmp_path, family, listen):
    swarm = start_swarm(seed_listens=listen)
    (tmp_path / "hosts").write_text(f"{getattr(swarm.seed.host, family)} seed.test\n")
    peer = swarm.start(swarm.internet.add_host(), "seed.test:4001", tmp_path / "hosts")
    assert peer.reachability() == "direct"
    assert [each.split("/")[2] for each in peer.addresses()] == [getattr(peer.host, family)]


def test_neighbours_behind_one_nat_meet_on_their_own_network(start_swarm):
    swarm = start_swarm()
    one = swarm.join(nat="randomising")
    other = swarm.join(beside=one.host)
    assert not other.is_relayed(one.id)


def test_a_seed_serves_thousands_with_the_usual_number_of_descriptors(start_swarm):
    swarm = start_swarm(round_trip=0, secret=None)  # Each node would take 40 ms to stretch one.
    swarm.seed.limit_descriptors(1024)
    assert swarm.join().gather_crowd(2000, swarm.seeds, swarm.seed.id) == 2000
    assert swarm.seed.descriptors() < 700


def test_the_doctor_describes_a_slow_host_behind_a_nat(start_swarm, tmp_path):
    swarm = start_swarm()
    host = swarm.internet.add_host(nat="preserving", megabits=10)
    (tmp_path / "secret").write_text(swarm.secret)
    command = ["peergrad", "doctor", *swarm.seeds, "--secret-file", str(tmp_path / "secret")]
    report = host.run(command)
    assert "admits this node" in report
    assert f"The seeds see it at {host.public_ip}." in report
    assert "reach it by relay" in report
    assert "The link is slow" in report
