"""Our node against go-libp2p, as kubo ships it. Run with `hatch run test-interop`."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import subprocess
from pathlib import Path
from random import Random

import pytest

from peergrad.p2p import Address, AdmissionError, AsyncNode, Identity, PeerId

pytestmark = pytest.mark.interop

# kubo must contact nobody: no bootstrap list, discovery, port mapping or routing.
SETTINGS = {
    "Addresses.Swarm": ["/ip4/127.0.0.1/tcp/0", "/ip4/127.0.0.1/udp/0/quic-v1"],
    "Addresses.Gateway": [],
    "AutoConf.Enabled": False,
    "AutoTLS.Enabled": False,
    "Bootstrap": [],
    "Discovery.MDNS.Enabled": False,
    "Routing.Type": "none",
    "Swarm.DisableNatPortMap": True,
}


class Kubo:
    def __init__(self, folder):
        self.environment = os.environ | {"IPFS_PATH": str(folder), "IPFS_TELEMETRY": "off"}

    def run(self, *arguments):
        run = subprocess.run(
            ["ipfs", *arguments], env=self.environment, capture_output=True, text=True, timeout=60
        )
        assert run.returncode == 0, run.stderr
        return run.stdout

    async def call(self, *arguments):
        return await asyncio.to_thread(self.run, *arguments)


@pytest.fixture
def kubo(tmp_path):
    assert shutil.which("ipfs"), "kubo's `ipfs` is not on the PATH; see CONTRIBUTING.md"
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "this network has a way out; use `hatch run test-interop`"
    kubo = Kubo(tmp_path)
    kubo.run("init", "--profile=test", "--empty-repo")
    for name, value in SETTINGS.items():
        kubo.run("config", "--json", name, json.dumps(value))
    options = {"env": kubo.environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["ipfs", "daemon"], **options) as daemon:
        try:
            assert any("Daemon is ready" in line for line in daemon.stdout)
            about = json.loads(kubo.run("id"))
            kubo.peer_id = PeerId.parse(about["ID"])
            [kubo.address] = [Address.parse(each) for each in about["Addresses"] if "/tcp/" in each]
            yield kubo
        finally:
            daemon.kill()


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
    async with AsyncNode(secret="sesame") as node:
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
