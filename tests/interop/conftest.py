"""Runs kubo, the stock go-libp2p that the tests marked `interop` talk to."""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import subprocess

import pytest

from peergrad.p2p import Address, PeerId

# kubo must contact nobody: no bootstrap list, discovery, port mapping or routing.
KUBO_SETTINGS = {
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
    def __init__(self, folder, cleanup):
        self._folder = folder
        self._cleanup = cleanup
        self._environment = os.environ | {"IPFS_PATH": str(folder), "IPFS_TELEMETRY": "off"}

    def start(self, settings=None):
        self.run("init", "--profile=test", "--empty-repo")
        self._configure(KUBO_SETTINGS | (settings or {}))
        options = {"env": self._environment, "stdout": subprocess.PIPE, "text": True}
        daemon = self._cleanup.enter_context(subprocess.Popen(["ipfs", "daemon"], **options))
        self._cleanup.callback(daemon.kill)
        assert any("Daemon is ready" in line for line in daemon.stdout)
        self.peer_id = PeerId.parse(self.run("id", "--format=<id>"))
        [tcp] = [each for each in self.run("swarm", "addrs", "listen").split() if "/tcp/" in each]
        self.address = Address.parse(tcp).with_peer(self.peer_id)

    def run(self, *arguments):
        run = subprocess.run(
            ["ipfs", *arguments], env=self._environment, capture_output=True, text=True, timeout=60
        )
        assert run.returncode == 0, run.stderr
        return run.stdout

    async def call(self, *arguments):
        return await asyncio.to_thread(self.run, *arguments)

    def _configure(self, settings):
        """In the file, since `ipfs config` takes a process for each setting."""
        path = self._folder / "config"
        config = json.loads(path.read_text())
        for name, value in settings.items():
            *sections, key = name.split(".")
            functools.reduce(dict.__getitem__, sections, config)[key] = value
        path.write_text(json.dumps(config))


@pytest.fixture
def no_way_out():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    names = [link["ifname"] for link in links if link]
    assert names == ["lo"], "this network has a way out; use `hatch run test-interop`"


@pytest.fixture
def unstarted_kubo(no_way_out, tmp_path):
    assert shutil.which("ipfs"), "kubo's `ipfs` is not on the PATH; see CONTRIBUTING.md"
    with contextlib.ExitStack() as cleanup:
        yield Kubo(tmp_path, cleanup)
