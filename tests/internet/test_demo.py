"""The demo on two machines."""

import re
import sys
from pathlib import Path

import pytest

from tools.netns import hosts

pytestmark = pytest.mark.namespaces

DEMO = [str(Path(sys.executable).with_name("peergrad")), "demo", "--peers", "1"]


@pytest.mark.usefixtures("_can_make_namespaces")
def test_a_demo_behind_a_nat_joins_by_the_printed_line_and_needs_its_secret():
    with hosts.Internet(round_trip=0.02) as internet:
        public, home = internet.add_host(), internet.add_host(nat="preserving")
        flags = f"--listen 0.0.0.0:4001 --announce {public.ip}:4001 --guests 1 --steps 10"
        host = public.start([*DEMO, *flags.split()]).process
        line = next(line.decode() for line in host.stdout if b"--join" in line)
        variable, address = re.fullmatch(
            r"  (\S+=\w{32}) peergrad demo --join (\S+)\n", line
        ).groups()
        assert home.start([*DEMO, "--join", address]).process.wait() == 2
        guest = home.start(["env", variable, *DEMO, "--join", address]).process
        outputs = [each.stdout.read().decode() for each in (guest, host)]
        assert (guest.wait(), host.wait()) == (0, 0)
    digests = re.findall(r" ([0-9a-f]{16})\n", "".join(outputs))
    assert (len(digests), len(set(digests))) == (4, 1)
    assert "up to 0.0 MB" not in outputs[0]
