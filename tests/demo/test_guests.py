"""What a hosting demo and its guests tell each other, without their peers."""

import asyncio
import shlex

import pytest

from peergrad.demo._guest import GuestDemo
from peergrad.demo._host import HostDemo
from peergrad.demo._invitation import DemoAccess, parse_join
from peergrad.demo._link import PROTOCOL
from peergrad.demo._messages import DemoConfig, PeerJob
from peergrad.p2p import Address, NodeOptions
from peergrad.utils import PeerError, ProtocolError

CONFIG = DemoConfig(steps=5, strategy="diloco", codec="int4", target_batch_size=32)


def host_for(guests):
    return HostDemo(CONFIG, DemoAccess(), guests=guests, listen=None, announce=None)


def guest_of(host):
    return GuestDemo(host.dht.addresses, host.access)


async def test_a_guest_that_leaves_is_not_waited_for_and_its_place_is_open_again(capsys):
    async with (host := host_for(2)).dht:
        await host.share_config()
        beginning = asyncio.create_task(host.wait_to_begin())
        async with (fickle := guest_of(host)).dht:
            await fickle.share_config()
            waiting = asyncio.create_task(fickle.wait_to_begin())
            while not host._ready:
                await host._wait_for_change()
            waiting.cancel()
        while host._ready:
            await host._wait_for_change()
        assert not beginning.done()
        first, second = guest_of(host), guest_of(host)
        async with first.dht, second.dht:
            assert [(await each.share_config()).guest for each in (first, second)] == [2, 3]
            await asyncio.gather(beginning, first.wait_to_begin(), second.wait_to_begin())
            await second.dht.close()
            digests = await asyncio.gather(host.exchange_digests("a"), first.exchange_digests("b"))
    assert digests == [{"guest 2": "b"}, {"the host": "a"}]
    assert "guest 3 left" in capsys.readouterr().out


async def test_a_guest_outlasts_its_host_once_it_has_begun():
    async with (host := host_for(0)).dht:
        await host.share_config()
        await host.wait_to_begin()
        early, late = guest_of(host), guest_of(host)
        async with early.dht, late.dht:
            await asyncio.gather(early.share_config(), late.share_config())
            await early.wait_to_begin()
            await host.dht.close()
            assert await early.exchange_digests("a") == {}
            with pytest.raises(PeerError, match="ended before this one could begin"):
                await late.wait_to_begin()


@pytest.mark.parametrize(
    "answer", [b"\xff", b'["DemoConfig", {"epochs": 1}]', b'["BeginTraining", {}]', b"1"]
)
async def test_another_version_is_named_as_the_cause(answer):
    async with (host := host_for(0)).dht, (guest := guest_of(host)).dht:
        host.dht.node.add_handler(PROTOCOL, lambda stream: stream.write_message(answer))
        with pytest.raises(ProtocolError, match="same version"):
            await guest.share_config()


def test_an_invitation_has_a_new_secret_in_the_environment_and_not_in_an_argument():
    addresses = Address.parse_all(["10.0.0.1:4001", "[fd00::1]:4001"])
    access = DemoAccess().beyond_loopback()
    variable, *command, joined = shlex.split(access.invitation(addresses))
    assert variable == f"PEERGRAD_SECRET={access.secret}"
    assert (command, parse_join(f" {joined}\r\n")) == (["peergrad", "demo", "--join"], addresses)
    job = PeerJob(config=CONFIG, number=1, peers=1, min_peers=1, seeds=[], secret=access.secret)
    assert access.secret not in repr(access) + repr(job)


def test_an_invitation_never_shows_a_secret_of_the_users_own(tmp_path):
    (path := tmp_path / "swarm.secret").write_text(secret := "correct horse battery staple")
    for given, part in (path, "--secret-file swarm.secret"), (secret, "PEERGRAD_SECRET="):
        access = DemoAccess.from_options(NodeOptions(secret=given)).beyond_loopback()
        assert access.secret == secret
        assert part in access.invitation([])
        assert secret not in access.invitation([])


def test_an_open_demo_makes_no_secret():
    access = DemoAccess.from_options(NodeOptions(admission="open")).beyond_loopback()
    assert access.options() == {"secret": None, "admission": "open"}
    assert access.invitation([]).startswith("peergrad demo --open --join")


async def test_a_host_behind_a_router_may_listen_on_a_name():
    listen, announce = Address.parse("localhost:4001"), Address.parse("127.0.0.1:4002")
    host = HostDemo(CONFIG, DemoAccess(), guests=0, listen=listen, announce=announce)
    assert host.seeds[-1] == listen.with_peer(host.dht.peer_id)
