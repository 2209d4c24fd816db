"""Our node against go-libp2p, as kubo ships it. Run with `hatch run test-interop`."""

import asyncio
import contextlib
import json
import logging
from random import Random

import pytest

from peergrad.p2p import AdmissionError, AsyncNode, Identity, PeerId

SECRET = "correct horse battery staple"

pytestmark = pytest.mark.interop


@pytest.fixture
def kubo(unstarted_kubo):
    unstarted_kubo.start()
    return unstarted_kubo


@pytest.mark.parametrize("dialler", ["ours", "kubo"])
async def test_each_pings_and_identifies_the_other(kubo, dialler):
    async with AsyncNode() as node:
        if dialler == "ours":
            assert await node.connect(kubo.address) == kubo.peer_id
        else:
            await kubo.call("swarm", "connect", str(node.addresses[0]))

        assert 0 < await node.ping(kubo.peer_id) < 10
        theirs = await node.identify(kubo.peer_id)
        assert theirs.agent.startswith("kubo/")
        assert theirs.addresses == (kubo.address,)
        assert "/ipfs/ping/1.0.0" in theirs.protocols
        assert theirs.observed_address.host == "127.0.0.1"

        assert (await kubo.call("ping", "--count=2", str(node.peer_id))).count("Pong received") == 2
        ours = json.loads(await kubo.call("id", str(node.peer_id)))
        assert ours["AgentVersion"].startswith("peergrad/")
        assert str(node.addresses[0]) in ours["Addresses"]
        assert {"/ipfs/id/1.0.0", "/ipfs/ping/1.0.0"} <= set(ours["Protocols"])

        [link] = json.loads(await kubo.call("swarm", "peers", "--direction", "--enc=json"))["Peers"]
        inbound, outbound = 1, 2
        assert link["Direction"] == (inbound if dialler == "ours" else outbound)


async def test_flow_control_agrees_over_many_windows(kubo):
    """kubo's ping echoes for as long as the stream lasts, so it serves as a bulk echo."""
    data = Random(0).randbytes(2**20)
    async with AsyncNode(kubo.address) as node:
        with await node.open_stream(kubo.peer_id, "/ipfs/ping/1.0.0") as stream:
            _, echoed = await asyncio.gather(stream.write(data), stream.read_exactly(len(data)))
    assert echoed == data


async def test_a_node_with_a_secret_has_nothing_to_do_with_kubo(kubo, caplog):
    caplog.set_level(logging.INFO)
    async with AsyncNode(secret=SECRET) as node:
        with pytest.raises(AdmissionError, match="secret is missing"):
            await node.connect(kubo.address)
        # kubo may think itself connected for a moment, or fail at once.
        with contextlib.suppress(AssertionError):
            await kubo.call("swarm", "connect", str(node.addresses[0]))
        assert caplog.text.count(f"refusing {kubo.peer_id}") == 2
        assert node.peers == ()


def test_kubo_reads_our_key_file(kubo, tmp_path):
    identity = Identity.from_file(tmp_path / "peer.key")
    imported = kubo.run("key", "import", "--ipns-base=b58mh", "ours", str(tmp_path / "peer.key"))
    assert PeerId.parse(imported) == identity.peer_id
