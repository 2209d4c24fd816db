"""Real processes and sockets, on hosts and behind NATs that are network namespaces."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tools.netns import hosts

PEER = str(Path(__file__).with_name("peer.py"))
ANSWER_SECONDS = 120


class Remote:
    """Has the methods of `Peer` in peer.py."""

    def __init__(self, host, hosts_file=None):
        self.host = host
        command = [sys.executable, PEER, host.ip]
        if hosts_file:
            script = 'mount --bind "$0" /etc/hosts && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", script, str(hosts_file), *command]
        self._worker = host.start(command)

    def __getattr__(self, method):
        def call(*arguments, **keywords):
            self._worker.send(json.dumps([method, arguments, keywords]))
            return self._worker.expect("result", ANSWER_SECONDS)

        return call

    def kill(self):
        self._worker.kill()


class Swarm:
    """A public seed, and the peers that have joined through it with only the secret."""

    def __init__(self, internet, seed_listens="0.0.0.0:4001", secret="the swarm's secret"):
        self.internet = internet
        self.secret = secret
        self.seed = self.start(internet.add_host(), (), listen=seed_listens)
        self.seeds = self.seed.addresses()[:1]

    def join(self, **link):
        return self.start(self.internet.add_host(**link), self.seeds)

    def start(self, host, initial_peers, hosts_file=None, **options):
        peer = Remote(host, hosts_file)
        options |= {"secret": self.secret} if self.secret else {"admission": "open"}
        peer.id = peer.join(initial_peers, **options)
        return peer


@pytest.fixture(scope="session")
def _can_make_namespaces():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("network namespaces need root, on Linux")
    if missing := [name for name in ("ip", "tc", "nft", "unshare") if not shutil.which(name)]:
        pytest.skip(f"install iproute2, nftables and util-linux, for {', '.join(missing)}")
    if refusal := subprocess.run(["unshare", "--net", "true"], capture_output=True).stderr:
        pytest.skip(f"this root may not make network namespaces: {refusal.decode().strip()}")


@pytest.fixture
def start_swarm(_can_make_namespaces):
    with ExitStack() as stack:
        yield lambda round_trip=0.02, **options: Swarm(
            stack.enter_context(hosts.Internet(round_trip=round_trip)), **options
        )


@pytest.fixture
def train_as_one():
    def train_as_one(peers, steps=3):
        """Waits for rounds in a row of just these peers, and checks their weights after each."""
        expected = peers[0].next_steps(steps, members=len(peers))
        assert [each["members"] for each in expected] == [sorted(p.id for p in peers)] * steps
        for peer in peers[1:]:
            digests = {each["step"]: each["digest"] for each in peer.steps(expected[-1]["step"])}
            assert [digests[each["step"]] for each in expected] == [e["digest"] for e in expected]
        return expected

    return train_as_one
