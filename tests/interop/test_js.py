"""Our nodes against js-libp2p. Run with `hatch run test-interop`, which installs it."""

import asyncio
import json
from contextlib import ExitStack
from random import Random

import pytest

from peergrad.p2p import Address, AsyncNode, BrokenStreamError
from tools.worker import ROOT, Worker

pytestmark = pytest.mark.interop

PEER = ROOT / ".hatch" / "js" / "peer.js"
ECHO, OPEN = "/echo/1", {"admission": "open"}
DATA = Random(0).randbytes(2**20)


class JsPeer:
    def __init__(self, worker):
        self._worker = worker

    async def call(self, name, **options):
        self._worker.send(json.dumps([name, options]))
        return await asyncio.to_thread(self._worker.expect, "result", 30)


@pytest.fixture
def start_js(no_way_out):
    assert PEER.exists(), "js-libp2p is not installed; use `hatch run test-interop`"
    with ExitStack() as stack:

        async def start_js(**options):
            peer = JsPeer(stack.enter_context(Worker(["node", str(PEER)])))
            [peer.address] = Address.parse_all(await peer.call("start", **options))
            peer.peer_id = peer.address.peer_id
            return peer

        yield start_js


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)


async def check_echo(node, peer_id, data=DATA):
    with await node.open_stream(peer_id, ECHO) as stream:
        _, echoed = await asyncio.gather(stream.write(data), stream.read_exactly(len(data)))
    assert echoed == data


async def test_each_side_dials_the_other(start_js):
    js = await start_js()
    async with AsyncNode(js.address, **OPEN) as caller, AsyncNode(**OPEN) as callee:
        await check_echo(caller, js.peer_id)
        assert await js.call("ping", address=str(callee.addresses[0])) >= 0
        await check_echo(callee, js.peer_id)


async def test_identifies_and_pings_may_come_at_once(start_js):
    js = await start_js()
    async with AsyncNode(**OPEN) as node:
        await node.connect(js.address)
        for _ in range(10):
            infos = await asyncio.gather(*(node.identify(js.peer_id) for _ in range(4)))
            assert all(ECHO in each.protocols for each in infos)
            assert min(await asyncio.gather(*(node.ping(js.peer_id) for _ in range(4)))) > 0


async def test_its_relays_limit_is_named_and_avoided(start_js):
    js = await start_js(reservations={"maxReservations": 8})
    async with (
        AsyncNode(**OPEN) as ours,
        AsyncNode(listen=(), relays=[js.address, *ours.addresses], **OPEN) as callee,
    ):
        callee.add_handler(ECHO, echo)
        async for addresses in callee.watch_addresses():
            if len(circuits := {each.relay: each for each in addresses}) == 2:
                break
        # On loopback a hole punch would succeed, and so take the data off the relay.
        await callee.remove_handler("/libp2p/dcutr")
        for addresses in [*[circuits.values()] * 4, [circuits[js.peer_id]]]:
            async with AsyncNode(listen=(), **OPEN) as caller:
                await caller.remove_handler("/libp2p/dcutr")
                await caller.connect(addresses)
                if len(addresses) == 2:
                    assert caller.relay_to(callee.peer_id) == ours.peer_id
                else:
                    with pytest.raises(BrokenStreamError, match="after 131,072 bytes or"):
                        await check_echo(caller, callee.peer_id)


async def test_it_reserves_at_our_relay_and_is_reached_there(start_js):
    async with AsyncNode(**OPEN) as relay:
        js = await start_js(listen=f"{relay.addresses[0]}/p2p-circuit")
        async with AsyncNode(js.address, listen=(), **OPEN) as node:
            await check_echo(node, js.peer_id)
        assert relay.relay_usage.bytes_relayed > 2 * len(DATA)


async def test_it_hears_when_our_addresses_change(start_js):
    js = await start_js()
    async with (
        AsyncNode(**OPEN) as relay,
        AsyncNode(js.address, listen=(), relays=relay.addresses, **OPEN) as node,
    ):
        await js.call("ping", address=str(node.addresses[0]))
        await relay.close()
        # The relay comes back with a further address, and so the node has one too.
        again = {"listen": relay.addresses[0].with_peer(None), "identity": relay.identity}
        async with AsyncNode(announce="localhost:4001", **again, **OPEN), asyncio.timeout(20):
            # Its address book has no event that we could wait for.
            while "/dns/localhost/" not in str(await js.call("knownAddresses")):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
