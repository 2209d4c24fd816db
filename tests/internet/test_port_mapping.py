"""`port_mapping=True` behind a NAT whose router runs miniupnpd."""

import shutil

import pytest

pytestmark = pytest.mark.namespaces


@pytest.fixture
def home(start_swarm, tmp_path):
    if not shutil.which("miniupnpd"):
        pytest.skip("install miniupnpd, with its nftables backend")
    swarm = start_swarm()
    host = swarm.internet.add_host(nat="randomising")
    host.site.start_upnp(tmp_path)
    return swarm, host


def test_two_peers_of_one_home_are_dialled_at_their_own_ports_until_they_close(home):
    swarm, host = home
    assert swarm.join(beside=host).reachability() == "relayed"
    assert host.site.forwarded_ports() == []

    hosts = host, swarm.internet.add_host(beside=host)
    peers = [
        swarm.start(each, swarm.seeds, listen="0.0.0.0:4001", port_mapping=True) for each in hosts
    ]
    assert [each.reachability() for each in peers] == ["direct"] * 2
    ports = sorted(int(each.addresses()[0].split("/")[4]) for each in peers)
    assert (ports[0], host.site.forwarded_ports()) == (4001, ports)
    stranger = swarm.join(nat="randomising")
    assert [stranger.is_relayed(each.id) for each in peers] == [False, False]
    for each in peers:
        each.close()
    assert host.site.forwarded_ports() == []


def test_with_no_upnp_it_says_so_and_uses_a_relay(start_swarm, capfd):
    swarm = start_swarm()
    peer = swarm.start(swarm.internet.add_host(nat="randomising"), swarm.seeds, port_mapping=True)
    assert peer.reachability() == "relayed"
    assert "UPnP may be switched off" in capfd.readouterr().err
