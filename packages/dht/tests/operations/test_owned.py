"""Records that only one peer's key can write."""

import asyncio
from dataclasses import replace

import pytest

from peergrad.dht import AmbiguousOwnerError
from peergrad.dht._records._keys import PLAIN, encode_key, position_of
from peergrad.dht._requests._requester import Write
from peergrad.dht._wire_pb2 import Receipt
from peergrad.utils import UsageError

KEY = encode_key("key")


def overhear(dht, owner):
    return dht._storage.stored_key(position_of(KEY)).entries[PLAIN, owner.peer_id]


async def send(sender, to, entry, key=KEY):
    return await sender._overlay._requester.store(to._neighbours.us, Write(key, entry, 0))


@pytest.mark.parametrize("subkey", [None, "sub"])
async def test_only_the_owner_can_replace_or_withdraw(tables, subkey):
    owner, other, _ = await tables.swarm(3)

    async def read():
        record = (await other.get_subkeys("key")).get(subkey) if subkey else await other.get("key")
        return record and (record.value, record.owner)

    assert await other.store("key", "open", subkey=subkey, ttl=999)
    assert await read() == ("open", None)
    assert await owner.store("key", "first", subkey=subkey, owned=True)
    assert not await other.store("key", "unsigned", subkey=subkey)
    assert not await other.withdraw("key", subkey=subkey)
    assert await read() == ("first", owner.peer_id)
    assert await owner.store("key", "second", subkey=subkey, owned=True, ttl=5)
    assert await read() == ("second", owner.peer_id)
    assert await owner.withdraw("key", subkey=subkey)
    assert await read() is None


async def test_coming_first_gives_no_claim_to_a_key(tables):
    owner, squatter, reader = await tables.swarm(3)
    await squatter.store("key", "squatted", owned=True)
    assert await reader.get("key", owner=owner.peer_id) is None
    assert await owner.store("key", "true", owned=True)
    assert (await reader.get("key", owner=owner.peer_id)).value == "true"
    first = await reader.get("key", owner=owner.peer_id, first_answer=True)
    assert first.value == "true"
    with pytest.raises(AmbiguousOwnerError, match=r"2 peers own a record under 'key'.*pass owner="):
        await reader.get("key")
    with pytest.raises(UsageError, match="owner must be a PeerId"):
        await reader.get("key", owner=str(owner.peer_id))


@pytest.mark.parametrize("name", [bytes, str, lambda peer_id: ("peer", str(peer_id))])
async def test_a_key_or_subkey_that_names_a_peer_is_that_peers(tables, name):
    dhts = await tables.swarm(2)
    for writer in dhts:
        for named in dhts:
            await writer.store("map", writer is named, subkey=name(named.peer_id), owned=True)
            await writer.store(name(named.peer_id), writer is named, owned=True)
    records = await dhts[0].get_subkeys("map")
    assert {subkey: (each.value, each.owner) for subkey, each in records.items()} == {
        name(dht.peer_id): (True, dht.peer_id) for dht in dhts
    }
    assert all([(await dhts[0].get(name(dht.peer_id))).value for dht in dhts])


async def test_an_unsigned_write_that_skips_the_writers_own_check_displaces_nothing(tables):
    owner, rogue = await tables.swarm(2)
    await owner.store("key", "true", owned=True)
    signed = overhear(rogue, owner)
    await send(
        rogue, owner, replace(signed, ownership=None, version=signed.version + 1, value=b"\1")
    )
    assert (await owner.get("key")).value == "true"


@pytest.mark.parametrize("forgery", [{"value": b"\1"}, {"value": b""}, {"version": 2**62}])
async def test_a_forgery_is_refused_on_store_and_again_on_read(tables, forgery):
    owner, forger = await tables.swarm(2)
    await owner.store("key", "true", owned=True)
    forged = replace(overhear(forger, owner), **forgery)
    receipt = await send(forger, owner, forged)
    assert (receipt.outcome, receipt.reason) == (
        Receipt.INVALID,
        "a record lacks its owner's signature",
    )
    forger._storage.stored_key(position_of(KEY)).entries[forged.slot] = forged
    reader = await tables.join(forger, listen=())
    assert (await reader.get("key")).value == "true"
    owner.host.crash()
    assert await reader.get("key") is None


async def test_a_record_cannot_be_moved_to_another_key(tables):
    owner, rogue = await tables.swarm(2)
    await owner.store("key", "true", owned=True)
    receipt = await send(rogue, owner, overhear(rogue, owner), key=encode_key("other"))
    assert receipt.outcome == Receipt.INVALID


async def test_a_replay_neither_rolls_back_nor_changes_a_lifetime(tables):
    owner, rogue = await tables.swarm(2)
    await owner.store("key", "old", owned=True, ttl=1000)
    old = overhear(rogue, owner)
    await owner.store("key", "new", owned=True, ttl=100)
    new = overhear(rogue, owner)
    await asyncio.sleep(50)
    assert (await send(rogue, owner, old)).outcome == Receipt.SUPERSEDED
    for shift in -49.9, 50:
        await send(rogue, owner, replace(new, expires_at=new.expires_at + shift))
    record = await owner.get("key", first_answer=True)
    assert (record.value, record.ttl) == ("new", pytest.approx(50, abs=0.5))
    await owner.withdraw("key")
    assert (await send(rogue, owner, new)).outcome == Receipt.SUPERSEDED
    assert await owner.get("key") is None


async def test_a_replay_from_before_the_owners_restart_loses_too(sim, tables):
    rogue = await tables.join()
    owner = await tables.join(rogue)
    for value in range(3):
        await owner.store("key", value, owned=True, ttl=10)
    old = overhear(rogue, owner)
    owner.host.crash()
    await asyncio.sleep(100)
    owner = await tables.join(rogue, identity=owner.node.identity)
    await owner.store("key", "new", owned=True)
    until = rogue.node.runtime.clock() + 10
    receipt = await send(rogue, owner, replace(old, expires_at=until, guarded_until=until))
    assert receipt.outcome == Receipt.SUPERSEDED


async def test_a_contested_subkey_hides_no_other(tables, caplog):
    dhts = await tables.swarm(2)
    for index, dht in enumerate(dhts):
        await dht.store("key", index, subkey="contested", owned=True)
    await dhts[0].store("key", 0, subkey="plain")
    assert list(await dhts[0].get_subkeys("key")) == ["plain"]
    assert "2 peers own a record under 'key', subkey 'contested'" in caplog.text
    assert (await dhts[0].get_subkeys("key", owner=dhts[1].peer_id))["contested"].value == 1


async def test_an_owner_can_withdraw_what_its_validators_no_longer_accept(tables):
    owner, other = await tables.swarm(2)
    await owner.store("key", "value", owned=True)
    owner.add_validator(lambda record: False)
    assert await owner.withdraw("key")
    assert await other.get("key") is None
