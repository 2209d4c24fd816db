"""The README's way to a second machine, as it is printed."""

import re
import sys
from pathlib import Path

import pytest

from tools.netns import hosts

pytestmark = pytest.mark.namespaces

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
PEERGRAD = str(Path(sys.executable).with_name("peergrad"))
PRELUDE = "from pathlib import Path; from peergrad.dht import DHT"


@pytest.mark.usefixtures("_can_make_namespaces")
def test_the_second_machine_joins_and_a_stranger_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [command] = re.findall(r"`peergrad (secret new \S+)`", README)
    first, other = re.findall(r"^dht = DHT\(.*secret=.*$", README, re.MULTILINE)

    def python(*lines):
        return [sys.executable, "-u", "-c", "\n".join([PRELUDE, *lines])]

    with hosts.Internet(round_trip=0.02) as internet:
        public, home = internet.add_host(), internet.add_host(nat="preserving")
        public.run([PEERGRAD, *command.split()])
        seed = public.start(python(first, "print(dht.store('model', 42))", "input()")).process
        assert seed.stdout.readline() == b"True\n"
        joining = other.replace("FIRST_HOST", public.ip)
        assert home.run(python(joining, "print(dht.get('model').value)")).strip() == "42"
        for options, error in ("", "UsageError"), ("admission='open'", "RefusedError"):
            attempt = f"try: DHT('{public.ip}:4001', {options})"
            assert error in home.run(python(attempt, "except Exception as e: print(repr(e))"))
