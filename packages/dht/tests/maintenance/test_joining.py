"""Becoming one swarm, staying one, and keeping strangers out of it."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from peergrad.p2p import (
    BrokenStreamError,
    Identity,
    IdentityInUseError,
    RefusedError,
    Token,
    TokenAdmission,
    UnreachableError,
)

SECRET = "correct horse battery staple"


async def assert_one_swarm(dhts, key="roll call"):
    await asyncio.gather(*(dht.store(key, 0, subkey=index) for index, dht in enumerate(dhts)))
    for dht in dhts:
        assert sorted(await dht.get_subkeys(key)) == list(range(len(dhts)))


@pytest.mark.large
async def test_peers_that_join_at_once_find_each_others_subkeys(tables):
    seed = await tables.join()

    async def announce(index):
        dht = await tables.join(seed)
        await dht.store("run", index, subkey=index)
        return dht

    for dht in await asyncio.gather(*map(announce, range(24))):
        assert sorted(await dht.get_subkeys("run")) == list(range(24))


@pytest.mark.parametrize("sim", range(3), indirect=True)
async def test_peers_with_no_first_among_them_form_one_swarm(sim, tables):
    hosts = [sim.add_host(delay=0.01, jitter=0.02) for _ in range(6)]
    seeds = [f"{host.ip}:4001" for host in hosts]
    await assert_one_swarm(
        await asyncio.gather(*(tables.join(seeds, host=h, listen="0.0.0.0:4001") for h in hosts))
    )


async def test_two_seeds_that_do_not_know_each_other_are_joined_by_a_peer(tables):
    one, other = await tables.swarm(2), await tables.swarm(2)
    bridge = await tables.join([*one[0].addresses, *other[0].addresses])
    await asyncio.sleep(20)
    await assert_one_swarm([*one, *other, bridge])


async def test_the_seed_may_die_and_any_peer_can_admit_the_next(sim, tables):
    seed = await tables.join()
    dhts = [await tables.join(seed) for _ in range(2)]
    seed.host.crash()
    dhts.append(await tables.join([*seed.addresses, *dhts[1].addresses]))
    # A client too, for those on its own network.
    dhts.append(hidden := await tables.join(dhts[0], host=sim.add_host(behind_nat=True)))
    dhts.append(await tables.join(hidden, host=hidden.host))
    await assert_one_swarm(dhts)


async def test_a_seed_that_comes_back_empty_and_with_a_new_key_is_found_again(sim, tables):
    host = sim.add_host()
    seed = await tables.join(host=host, listen="0.0.0.0:1")
    peer = await tables.join(f"{host.ip}:1")
    await peer.store("key", "value", ttl=3600)
    await asyncio.sleep(200)
    await seed.node.close()
    await asyncio.sleep(200)
    seed = await tables.join(host=host, listen="0.0.0.0:1")
    await asyncio.sleep(70)
    assert (await (await tables.join(seed)).get("key")).value == "value"


@pytest.mark.parametrize(
    ("size", "seconds"), [(2, 10), (2, 3000), pytest.param(12, 200, marks=pytest.mark.large)]
)
async def test_a_healed_partition_becomes_one_swarm_again_without_its_seed(
    sim, tables, size, seconds
):
    seed = await tables.join(replicas=3)
    dhts = [await tables.join(seed, replicas=3) for _ in range(size)]
    seed.host.crash()
    left, right = dhts[: size // 2], dhts[size // 2 :]
    late_host = sim.add_host()
    sim.partition([late_host, *(dht.host for dht in left)], [dht.host for dht in right])
    left.append(await tables.join(left[0], host=late_host, replicas=3))
    for name, side in ("left", left), ("right", right):
        await side[0].store_many(dict.fromkeys(range(10), name), subkey=name, ttl=9999)
    await asyncio.sleep(seconds)
    assert list(await left[-1].get_subkeys(0)) == ["left"]
    sim.heal()
    await asyncio.sleep(min(2 * seconds, 70))
    for key, dht in zip(range(10), (left + right) * 10, strict=False):
        assert sorted(await dht.get_subkeys(key)) == ["left", "right"]
    await assert_one_swarm(left + right)


async def test_joining_through_a_node_with_no_dht_is_an_error(sim, tables):
    with pytest.raises(UnreachableError, match="does not serve /peergrad/dht/1"):
        await tables.join(await sim.add_host().start_node())


async def test_a_key_in_use_is_noticed_through_a_seed_that_never_met_its_holder(sim, tables):
    dhts = await tables.swarm(4)
    holder, seed = dhts[:2]
    holder.host.reset_connections(seed.host)
    with pytest.raises(IdentityInUseError, match="another live node has the same key"):
        await tables.join(seed, identity=holder.node.identity)


async def test_a_stranger_can_neither_join_nor_be_taken_for_a_replica(tables):
    seed, member = await tables.swarm(2, secret=SECRET)
    with pytest.raises(RefusedError, match="secret is wrong"):
        await tables.join(seed, secret=SECRET + "!")
    assert set(await member.nearest_peers("key")) == {seed.peer_id, member.peer_id}


async def test_a_peer_whose_token_expires_is_told_rather_than_left_alone(sim, tables):
    organiser = Identity(random=sim.random)

    def token(identity, seconds):
        date = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
        return Token.issue(organiser, identity.peer_id, expires=date)

    seed = await tables.join(identity=organiser, admission=TokenAdmission(token(organiser, 9999)))
    identity = Identity(random=sim.random)
    rule = TokenAdmission(token(identity, 100))
    peer = await tables.join(seed, identity=identity, admission=rule)
    assert await peer.store("key", "in time", ttl=999)
    await asyncio.sleep(100)
    for call in peer.store("key", "too late"), peer.get("key"):
        with pytest.raises(RefusedError, match="token expired"):
            await call
    assert (await seed.get("key")).value == "in time"
    rule.renew(token(identity, 9999))
    assert await peer.store("key", "renewed")
    assert (await seed.get("key")).value == "renewed"


async def test_a_reachable_peer_becomes_a_server_though_many_behind_nat_keep_the_seed_busy(
    sim, tables
):
    seed, other = await tables.swarm(2)
    hosts = [sim.add_host(behind_nat=True) for _ in range(40)]
    hidden = await asyncio.gather(*(host.start_node(seed.addresses) for host in hosts))
    with pytest.raises(BrokenStreamError, match="it is busy"):
        await hidden[0].can_be_dialled_by(seed.peer_id)
    newcomer = await tables.join(seed)
    await asyncio.sleep(1)
    assert not newcomer.is_client
    assert newcomer.peer_id in await other.nearest_peers("key")
