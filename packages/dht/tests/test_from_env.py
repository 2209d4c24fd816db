"""`DHT.from_env()` joins as the environment says, and remembers peers for its next start."""

import asyncio
import os
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest

from peergrad.dht import DHT, AsyncDHT
from peergrad.dht._api._peer_cache import MAX_PEERS, PeerCache
from peergrad.p2p import (
    Address,
    Identity,
    IdentityInUseError,
    RefusedError,
    Token,
    TokenAdmission,
    UnreachableError,
)
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._node._limits import NodeLimits
from peergrad.utils import UsageError, wait_at_most

SECRET = "a secret of some length"
IMPATIENT = NodeLimits(connections=ConnectionLimits(join_seconds=0.5))


@pytest.fixture(autouse=True)
def set_variables(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("PEERGRAD_")]:
        monkeypatch.delenv(name)

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"PEERGRAD_{name.upper()}", str(value))

    return set_variables


def test_with_nothing_set_it_begins_a_swarm_on_loopback(tmp_path):
    with DHT.from_env() as dht:
        assert [each.is_loopback for each in dht.addresses] == [True]
        assert dht.node.peers == ()
    assert not list(tmp_path.iterdir())


def test_a_script_that_ignores_the_swarm_it_was_given_is_warned(set_variables, caplog):
    with DHT() as seed:
        set_variables(initial_peers=seed.addresses[0])
        with DHT.from_env(), DHT(seed.addresses):
            assert not caplog.records
        with DHT():
            assert "to join that, call DHT.from_env()" in caplog.text


@pytest.mark.parametrize("way", ["secret", "secret_file"])
def test_it_joins_with_the_secret_and_the_key(set_variables, tmp_path, way):
    (tmp_path / "secret").write_text(SECRET)
    with DHT(secret=SECRET) as seed:
        (tmp_path / "my seeds.txt").write_text(str(seed.addresses[0]))
        set_variables(initial_peers="127.0.0.1:1\r\n\r\nmy seeds.txt\n", identity="peer.key")
        set_variables(secret="another secret, which the file overrules")
        set_variables(**{way: SECRET if way == "secret" else "secret"})
        with DHT.from_env() as dht:
            assert dht.node.peers == (seed.peer_id,)
            assert dht.peer_id == Identity.from_file("peer.key").peer_id
        set_variables(initial_peers=seed.addresses[0])
        with pytest.raises(RefusedError):
            DHT.from_env(secret="a keyword overrules them both")


def test_it_shows_a_token(set_variables, tmp_path):
    issue = partial(Token.issue, Identity(), expires=timedelta(days=1))
    (tmp_path / "token").write_text(str(issue(Identity.from_file("peer.key").peer_id)))
    key = Identity()
    with DHT(identity=key, admission=TokenAdmission(issue(key.peer_id))) as seed:
        set_variables(initial_peers=seed.addresses[0], identity="peer.key", token_file="token")
        with DHT.from_env() as dht:
            assert dht.node.peers == (seed.peer_id,)


def test_it_listens_and_announces_as_it_is_told(set_variables):
    set_variables(listen="127.0.0.1:0", announce="192.0.2.1:4001", open=1)
    with DHT.from_env() as dht:
        assert dht.node.core.is_open
        assert dht.addresses[0].host == "192.0.2.1"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"initial_peers": " "}, r"\$PEERGRAD_INITIAL_PEERS is empty"),
        ({"secret": ""}, r"\$PEERGRAD_SECRET is empty"),
        ({"open": "no"}, "must be 1 or 0"),
        ({"open": 1, "secret": SECRET}, "goes with no secret or token"),
        ({"open": 0, "initial_peers": "192.0.2.1:4001"}, "secret"),
        ({"secret_file": "missing"}, "cannot read the .* missing"),
    ],
)
def test_a_bad_variable_is_named(set_variables, values, cause):
    set_variables(**values)
    with pytest.raises(UsageError, match=cause):
        DHT.from_env()


def test_a_later_rank_is_told_that_only_the_first_joins(set_variables, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    monkeypatch.setenv("RANK", "1")
    DHT.from_env().close()  # With no key in common, each rank may be a peer.
    set_variables(identity="peer.key")
    with pytest.raises(UsageError, match="only rank 0 talks to the swarm"):
        DHT.from_env()


def dead_address():
    with DHT() as dht:
        return dht.addresses[0]


def test_it_joins_through_a_remembered_peer_when_the_seed_is_gone(set_variables, tmp_path):
    with DHT() as other:
        (tmp_path / "peers").write_text(str(other.addresses[0]))
        set_variables(initial_peers=dead_address(), peer_cache="peers")
        with DHT.from_env() as dht:
            assert dht.node.peers == (other.peer_id,)


@pytest.mark.large
def test_dead_remembered_peers_stop_no_first_peer_and_hide_no_dead_seed(set_variables, tmp_path):
    remembered, seed = dead_address(), dead_address()
    (tmp_path / "peers").write_text(str(remembered))
    set_variables(peer_cache="peers")
    DHT.from_env(limits=IMPATIENT).close()
    set_variables(initial_peers=seed)
    with pytest.raises(UnreachableError, match=str(seed.port)) as caught:
        DHT.from_env(limits=IMPATIENT)
    assert str(remembered.peer_id) not in str(caught.value)


def test_a_first_peer_whose_key_is_in_use_does_not_begin_alone(set_variables, tmp_path):
    with DHT() as other, DHT(other.addresses, identity="peer.key"):
        (tmp_path / "peers").write_text(str(other.addresses[0]))
        set_variables(identity="peer.key", peer_cache="peers")
        with pytest.raises(IdentityInUseError):
            DHT.from_env()


async def test_peers_that_were_met_through_other_seeds_are_not_joined(sim, tmp_path):
    seed = await AsyncDHT(node=await sim.add_host().start_node()).start()
    ours = await AsyncDHT(node=await sim.add_host().start_node(seed.addresses)).start()
    path, [address] = tmp_path / "peers", seed.addresses
    await wait_at_most(10, PeerCache(path, [address]).keep_current(ours))
    assert PeerCache(path, [address.with_peer(None)]).addresses == (address,)
    assert PeerCache(path, ours.addresses).addresses == PeerCache(path).addresses == ()


def test_a_damaged_cache_is_passed_over(set_variables, tmp_path, caplog):
    (tmp_path / "peers").write_bytes(bytes(100))
    set_variables(peer_cache="peers")
    DHT.from_env().close()
    assert "ignoring the peers that were remembered" in caplog.text


def peers_in(path):
    return {address.peer_id for address in Address.parse_all(path)}


@pytest.mark.large
async def test_the_cache_has_live_peers_first_and_outlasts_an_outage(sim, tmp_path):
    async def add(seeds=()):
        return await AsyncDHT(node=await sim.add_host().start_node(seeds)).start()

    ours, path = await add(), tmp_path / "peers"
    sim.hosts[0].spawn(PeerCache(path).keep_current(ours))
    early = [await add(ours.addresses) for _ in range(MAX_PEERS)]
    await asyncio.sleep(10)
    assert peers_in(path) == {each.peer_id for each in early}
    for host in sim.hosts[1:]:
        host.crash()
    await asyncio.sleep(1800)
    assert (ours.known_addresses, len(peers_in(path))) == ((), MAX_PEERS)
    late = await add(ours.addresses)
    await asyncio.sleep(60)
    assert Address.parse_all(path)[0].peer_id == late.peer_id
    assert len(peers_in(path)) == MAX_PEERS


async def test_no_host_name_is_remembered_and_a_full_disk_is_named_once(sim, tmp_path, caplog):
    named, plain = (f"{at}/tcp/1/p2p/{Identity().peer_id}" for at in ("/dns/a.b", "/ip4/10.0.0.1"))
    node = SimpleNamespace(runtime=sim.add_host().runtime)
    dht = SimpleNamespace(
        closed=False, node=node, known_addresses=Address.parse_all([named, plain])
    )
    keeping = asyncio.create_task(PeerCache(tmp_path / "peers").keep_current(dht))
    await PeerCache(tmp_path / "missing" / "peers").keep_current(dht)
    await asyncio.sleep(10)
    keeping.cancel()
    assert (tmp_path / "peers").read_text() == f"# Met through: nobody\n{plain}\n"
    assert caplog.text.count("cannot remember peers") == 1
