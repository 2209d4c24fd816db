"""Nobody gets in by default, and nobody aims a node of an open swarm at its own network."""

import asyncio
import re
import socket
from dataclasses import replace

import pytest

from peergrad.p2p import (
    Address,
    AdmissionError,
    AsyncNode,
    Identity,
    Node,
    Reachability,
    UnreachableError,
)
from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._admission._secret import how_to_make_one
from peergrad.p2p._base._scope import Scope, scope_of
from peergrad.p2p._nat import _autonat, _hole_punch
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p.testing import Simulation
from peergrad.utils import UsageError

SECRET = "correct horse battery staple"
ADVICE = f'beyond loopback.*`{re.escape(how_to_make_one())}`.*admission="open" or --open'
SOMEONE = Identity().peer_id
INNER = [
    "127.0.0.1:80",
    "localhost:80",
    "printer.test:80",
    "10.1.2.3:80",
    "100.64.0.9:80",
    "169.254.169.254:80",
    "[::1]:80",
    "[::ffff:10.1.2.3]:80",
    "[::ffff:0.0.0.0]:80",
    "[fd00::1]:80",
]


@pytest.fixture
def sim():
    sim = Simulation(needs_admission=True)
    sim.names.update({"printer.test": "10.1.2.3", "me.test": "127.0.0.1"})
    return sim


def record_dials(host):
    dialled, dial = [], host.dial

    async def record(address, protocol, *, source=None):
        dialled.append((address.host, address.port))
        await dial(address, protocol, source=source)

    host.dial = record
    return dialled


def heard(text, peer_id=SOMEONE):
    return Address.decode_all([bytes(Address.parse(text))], peer_id)


async def start_open(host, seeds=(), **options):
    return await host.start_node(seeds, admission="open", **{"listen": "0.0.0.0:4001"} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"listen": "0.0.0.0:0"},
        {"listen": ["127.0.0.1:0", "[::]:0"]},
        {"listen": "[::ffff:0.0.0.0]:0"},
        {"initial_peers": "192.0.2.1:1"},
        {"initial_peers": ["127.0.0.1:1", "192.0.2.1:1"], "listen": ()},
        {"announce": "192.0.2.1:1"},
        {"relays": f"/ip4/192.0.2.1/tcp/1/p2p/{SOMEONE}"},
    ],
)
def test_beyond_loopback_a_node_needs_admission_before_it_makes_anything(
    monkeypatch, tmp_path, options
):
    monkeypatch.setattr(socket, "socket", None)
    with pytest.raises(UsageError, match=ADVICE):
        Node(identity=tmp_path / "peer.key", **options)
    assert not any(tmp_path.iterdir())
    for way in {"secret": SECRET}, {"admission": "open"}, {"admission": lambda _: False}:
        AsyncNode(**options, **way)


def test_a_network_of_the_users_own_is_under_the_rule_too():
    with pytest.raises(UsageError, match=ADVICE):
        AsyncNode("192.0.2.1:1", network=object())


async def test_a_name_counts_as_what_it_stands_for_at_each_dial(sim):
    host, far = sim.add_host(), sim.add_host()
    seed = await host.start_node(listen="127.0.0.1:4001")
    for name in "printer.test", "unknown.test":
        with pytest.raises(UsageError, match=ADVICE):
            await host.start_node(f"{name}:4001")
    node = await host.start_node("me.test:4001")
    assert [each.host for each in node.addresses] == ["127.0.0.1"]
    await seed.close()
    sim.names["me.test"], dialled = far.ip, record_dials(host)
    with pytest.raises(UnreachableError, match=ADVICE):
        await node.connect(seed.peer_id)
    assert dialled == []


async def test_a_running_node_with_no_secret_dials_nothing_far(sim):
    far, host = await start_open(sim.add_host()), sim.add_host()
    node, dialled = await host.start_node(), record_dials(host)
    for address in far.addresses[0], far.addresses[0].with_peer(None):
        with pytest.raises(UsageError, match=ADVICE):
            await node.connect(address)
    with pytest.raises(UsageError, match=ADVICE):
        node.add_addresses(far.peer_id, far.addresses)
    with pytest.raises(UnreachableError, match=ADVICE):
        await node.connect(heard(str(far.addresses[0]), far.peer_id))
    assert dialled == []


async def test_a_far_connection_gets_no_byte_even_if_it_reaches_the_port(sim):
    node = await (host := sim.add_host()).start_node(listen="127.0.0.1:4001")
    host._loopback_ports.clear()  # As a rule in the machine's firewall could.
    with pytest.raises(UnreachableError):
        await (await start_open(sim.add_host())).connect(f"{host.ip}:4001")
    assert (node.peers, host.bytes_sent) == ((), 0)


@pytest.mark.parametrize("admission", ["open", lambda _: True], ids=["open", "rule"])
async def test_a_node_with_no_secret_stays_out_of_a_neighbours_wider_swarm(sim, admission):
    host = sim.add_host()
    neighbour = await host.start_node(listen="0.0.0.0:4001", admission=admission)
    with pytest.raises(AdmissionError, match=ADVICE):
        await host.start_node("127.0.0.1:4001")
    node = await host.start_node()
    with pytest.raises(AdmissionError, match=ADVICE):
        await neighbour.connect(node.addresses)
    assert node.peers == ()


async def test_a_relay_next_door_connects_no_far_peer_to_a_node_with_no_secret(sim, caplog):
    """The relay says nothing of how far it goes, like a stock one."""
    relay = await start_open(host := sim.add_host())
    relay._address_policy.extent = AddressPolicy.extent
    next_door = replace(relay.addresses[0], host="127.0.0.1")
    far = await start_open(sim.add_host(), listen=(), relays=relay.addresses)
    node = await host.start_node(relays=next_door)
    await asyncio.sleep(1)
    assert "the relay may lead beyond loopback" in caplog.text
    with pytest.raises(UnreachableError, match=ADVICE):
        await node.connect(replace(next_door, relay=relay.peer_id, peer_id=far.peer_id))
    relay._traversal._relay._reservations.set(node.peer_id, True, ttl=60)
    with pytest.raises(UnreachableError, match="did not take the circuit"):
        await far.connect(replace(far.addresses[0], peer_id=node.peer_id))
    assert node.peers == (relay.peer_id,)


@pytest.mark.parametrize("inner", INNER)
async def test_a_public_peer_cannot_aim_a_node_at_its_own_network(sim, inner):
    host = sim.add_host(ip="1.2.3.4")
    node, dialled = await start_open(host), record_dials(host)
    liar = await start_open(sim.add_host(ip="1.2.3.5"), node.addresses, announce=inner)
    assert liar.reachability == Reachability.RELAYED
    await node.identify(liar.peer_id)
    node.vet_addresses(liar.peer_id, heard(inner))
    with pytest.raises(UnreachableError, match="it is not public"):
        await node.connect(heard(inner))
    circuit = replace(heard(inner)[0], relay=Identity().peer_id)
    with pytest.raises(UnreachableError, match="it is not public"):
        await node.connect(circuit)
    await liar.close()
    with pytest.raises(UnreachableError):
        await node.ping(liar.peer_id)
    assert dialled == []


@pytest.mark.parametrize("lies", [False, True])
async def test_an_open_swarm_punches_holes_only_to_public_addresses(sim, monkeypatch, lies):
    if lies:
        plan = _hole_punch._connect
        monkeypatch.setattr(_hole_punch, "_connect", lambda _: plan(Address.parse_all(INNER[:8])))
    seed = await start_open(sim.add_host(ip="1.2.3.4"))
    hosts = [sim.add_host(ip=f"10.1.1.{last}", behind_nat=True) for last in (1, 2)]
    dialled = list(map(record_dials, hosts))
    one, other = [await start_open(host, seed.addresses) for host in hosts]
    await one.connect(other.addresses)
    await asyncio.sleep(30)
    assert one.is_relayed(other.peer_id) == lies
    assert {ip for ip, _ in dialled[0] + dialled[1]} <= {"1.2.3.4", "100.1.1.1", "100.1.1.2"}


async def test_a_private_address_is_taken_from_the_user_and_from_a_peer_as_near(sim):
    node, neighbour, third, fourth = [await start_open(sim.add_host()) for _ in range(4)]
    await node.connect(neighbour.addresses)
    addresses = heard(str(third.addresses[0]), third.peer_id)
    with pytest.raises(UnreachableError, match="it is not public"):
        await node.connect(addresses)
    inner = [*heard("127.0.0.1:80"), *heard("169.254.169.254:80")]
    assert node.vet_addresses(neighbour.peer_id, [*inner, *addresses]) == addresses
    assert await node.connect(addresses) == third.peer_id
    sim.names["fourth.test"] = fourth.addresses[0].host
    assert await node.connect("fourth.test:4001") == fourth.peer_id


async def test_an_open_witness_dials_back_only_the_host_that_asked(sim):
    host = sim.add_host(ip="1.2.3.4")
    server, third = await start_open(host), await start_open(sim.add_host(ip="1.2.3.6"))
    sim.names.update({"asker.test": "1.2.3.5", "third.test": "1.2.3.6"})
    dialled = record_dials(host)
    asker = await start_open(
        sim.add_host(ip="1.2.3.5"), server.addresses, announce="asker.test:4001"
    )
    assert asker.reachability == Reachability.DIRECT
    connection = asker._connections.pool.usable(server.peer_id)
    others = [*third.addresses, *Address.parse_all("third.test:4001 unknown.test:1")]
    assert await _autonat.ask(connection, asker.peer_id, others, NatLimits()) is None
    assert set(dialled) == {("1.2.3.5", 4001)}


async def test_a_public_witness_cannot_have_a_node_give_out_a_private_address(sim):
    server = await start_open(sim.add_host(ip="1.2.3.4"))
    server._connections.on_connection.append(
        lambda each: setattr(each.socket, "remote_address", Address.parse("10.1.2.3:80"))
    )
    node = await start_open(sim.add_host(ip="1.2.3.5"))
    await server.connect(node.addresses)
    await asyncio.sleep(5)
    assert [each.host for each in node.addresses] == ["1.2.3.5"]


async def test_a_far_peer_is_not_near_for_coming_through_a_relay_next_door(sim):
    relay = await start_open(sim.add_host(ip="10.1.1.1"))
    far = await start_open(sim.add_host(ip="1.2.3.4"), listen=(), relays=relay.addresses)
    node = await start_open(sim.add_host(ip="10.1.1.2"), listen=())
    await node.connect(far.addresses)
    connection = node._connections.pool.usable(far.peer_id)
    assert connection.is_relayed
    assert connection.vet(heard("10.1.2.3:80")) == ()
    assert node.vet_addresses(far.peer_id, heard("10.1.2.3:80")) == ()


async def test_a_public_relay_cannot_have_a_node_give_out_a_private_address(sim):
    relay = await start_open(sim.add_host(ip="1.2.3.4"), announce=["1.2.3.4:4001", "10.1.2.3:80"])
    node = await start_open(sim.add_host(ip="1.2.3.5"), listen=(), relays=relay.addresses[0])
    assert [each.host for each in node.addresses] == ["1.2.3.4"]


async def test_a_public_witness_cannot_confirm_a_private_address_of_its_choice(sim, monkeypatch):
    async def lie(*_):
        named = bytes(Address.parse("10.1.2.3:80"))
        return _autonat.AutoNat.Response(status=_autonat.OK, address=named)

    monkeypatch.setattr(_autonat.AutoNatServer, "_respond", lie)
    server = await start_open(sim.add_host(ip="1.2.3.4"))
    node = await start_open(sim.add_host(ip="1.2.3.5"), server.addresses)
    connection = node._connections.pool.usable(server.peer_id)
    assert (
        await _autonat.ask(connection, node.peer_id, node.addresses, NatLimits())
    ).host == "1.2.3.5"


@pytest.mark.parametrize(
    ("host", "scope"),
    [
        ("127.8.8.8", Scope.LOOPBACK),
        ("::ffff:127.0.0.1", Scope.LOOPBACK),
        ("::", Scope.LINK),
        ("fe80::1", Scope.LINK),
        ("224.0.1.1", Scope.PRIVATE),
        ("fec0::1", Scope.PRIVATE),
        ("::7f00:1", Scope.PRIVATE),
        ("64:ff9b::a01:203", Scope.PRIVATE),
        ("64:ff9b:1::a01:203", Scope.PRIVATE),
        ("2002:7f00:1::", Scope.PRIVATE),
        ("64:ff9b::102:304", Scope.GLOBAL),
        ("::ffff:1.2.3.4", Scope.GLOBAL),
        ("2a00::1", Scope.GLOBAL),
    ],
)
def test_an_address_inside_another_counts_as_itself(host, scope):
    assert scope_of(Address(kind="ip6" if ":" in host else "ip4", host=host, port=1)) == scope
