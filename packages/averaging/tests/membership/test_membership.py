"""The membership service alone, with attributes of the test's own."""

import asyncio

import pytest

from peergrad.averaging import Attribute, Membership
from peergrad.averaging._membership._directory import DHTDirectory
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.dht import AsyncDHT
from peergrad.utils import ProtocolError, TaskOwner


class Member:
    def __init__(self, host, dht, values, limits=None):
        self.host, self.id, self.parsed, self.log = host, dht.peer_id, 0, []
        self.membership, self.tasks = Membership(dht, "test", limits=limits), TaskOwner()
        self.attributes = {name: Attribute(name, self.parse) for name in values}
        for name, value in values.items():
            self.membership.add_attribute(self.attributes[name], value)
        self.membership.add_channel(
            "chat", lambda _, message: self.log.append(message), on_loss=self.log.append
        )

    def parse(self, data, earlier):
        if data == b"bad":
            raise ProtocolError("its load is bad")
        self.parsed += 1
        self.log.append(data)
        return data

    def publish(self, name, value):
        self.membership.publish(self.attributes[name], value)


@pytest.fixture
def join(sim):
    seed = []

    async def join(limits=None, **values):
        if not seed:
            seed.append(await AsyncDHT(node=await sim.add_host().start_node()).start())
        host = sim.add_host(delay=0.05)
        dht = await AsyncDHT(node=await host.start_node(seed[0].addresses)).start()
        member = Member(host, dht, values, limits)
        await host.spawn(member.membership.open(member.tasks))
        return member

    return join


@pytest.mark.parametrize("sim", range(4), indirect=True)
async def test_once_a_peer_has_opened_both_sides_know_all_of_each_others_attributes(sim, join):
    first = await join(role=b"stage 1", load=b"0.5")
    second = await join(role=b"stage 2", load=b"0.1")
    assert second.attributes["role"].values == {first.id: b"stage 1"}
    assert first.attributes["load"].values == {second.id: b"0.1"}
    assert not first.membership.unheard | second.membership.unheard


async def test_attributes_and_messages_keep_their_order_and_a_loss_comes_last(join):
    reader, writer = await join(role=b"", load=b""), await join(role=b"", load=b"")
    reader.log.clear()
    writer.publish("role", b"1")
    writer.membership.send(reader.id, "chat", b"2")
    writer.publish("load", b"3")
    writer.publish("load", b"3")
    await reader.membership.changes.wait_until(lambda: b"3" in reader.log)
    writer.host.crash()
    await reader.membership.changes.wait_until(lambda: not reader.membership.table.linked)
    assert reader.log == [b"1", b"2", b"3", writer.id]
    assert reader.attributes["role"].values == {}
    assert reader.membership.unheard == {writer.id}


async def test_a_burst_of_values_skips_to_the_latest_and_keeps_the_link(join):
    reader, writer = await join(load=b""), await join(load=b"")
    reader.log.clear()
    for count in range(5000):
        writer.publish("load", b"%d" % count)
        if count == 2:
            writer.membership.send(reader.id, "chat", b"message")
    await asyncio.sleep(1)
    assert reader.log == [b"2", b"message", b"4999"]


async def test_a_report_is_parsed_once_and_replaces_one_entry_in_place(join):
    reader, *others = [await join(load=b"0") for _ in range(5)]
    table, parsed = reader.attributes["load"].values, reader.parsed
    others[0].publish("load", b"1")
    await asyncio.sleep(1)
    assert reader.parsed == parsed + 1
    assert reader.attributes["load"].values is table
    assert sorted(table.values()) == [b"0", b"0", b"0", b"1"]


async def test_of_an_attribute_that_we_do_not_read_only_the_name_is_kept(join):
    ours, theirs = await join(load=b"0"), await join(load=b"0", later=b"bad")
    assert ours.membership.table.linked == {theirs.id: {"load", "later"}}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"load": b"bad"}, "its load is bad"),
        (dict.fromkeys("abcdefghijklmnopq", b""), "more than 16 attributes"),
        ({"x" * 65: b""}, "too long a name"),
    ],
)
async def test_a_peer_with_a_malformed_greeting_is_named_and_not_linked(
    join, caplog, values, cause
):
    sound, broken = await join(load=b"0"), await join(**values)
    assert sound.membership.table.linked == {}
    assert f"dropping the link to {broken.id}" in caplog.text
    assert cause in caplog.text


async def test_a_replica_that_refuses_our_listing_does_not_fail_the_membership(sim):
    seed = await AsyncDHT(node=await sim.add_host().start_node()).start()
    host = sim.add_host()
    dht = await AsyncDHT(node=await host.start_node(seed.addresses, listen=())).start()
    member = Member(host, dht, {})
    await host.spawn(member.membership.open(member.tasks))
    seed.add_validator(lambda _: False)
    await asyncio.sleep(300)
    assert member.tasks.failure is None


@pytest.mark.large
async def test_a_few_peers_read_a_list_that_stays_and_that_heals_a_long_partition(
    sim, join, monkeypatch
):
    members = [await join(MembershipLimits(readers_per_refresh=1)) for _ in range(6)]
    await asyncio.sleep(60)
    reads, read = [], DHTDirectory.read
    monkeypatch.setattr(DHTDirectory, "read", lambda self: reads.append(self) or read(self))
    await asyncio.sleep(120)
    assert 0 < len(reads) < 6 * 4 / 2  # Each has renewed its listing four times.

    side = [each.host for each in members[:3]]
    sim.partition(side, [host for host in sim.hosts if host not in side])
    await asyncio.sleep(200)
    assert {len(each.membership.table.listed) for each in members} == {2}
    sim.heal()
    await asyncio.sleep(240)
    assert {len(each.membership.table.linked) for each in members} == {5}


async def test_values_that_come_together_share_a_notice_and_the_last_is_not_missed(join):
    limits = MembershipLimits(max_unpaced_peers=0, notice_seconds_per_peer=0.1)
    reader, writer = await join(limits, load=b""), await join(load=b"")
    seen = []

    async def watch():
        while True:
            await reader.membership.changes.wait()
            seen.append(reader.attributes["load"].values[writer.id])

    await asyncio.sleep(5)
    watching = asyncio.create_task(watch())
    for value in b"1", b"2", b"3":
        writer.publish("load", value)
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.3)
    watching.cancel()
    assert list(dict.fromkeys(seen)) == [b"1", b"3"]
