"""The examples that need no torch."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def lines_of(name):
    command = [sys.executable, "-W", "error", EXAMPLES / name]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout.splitlines()


def test_the_dht_keeps_owned_records_and_subkeys_after_its_seed_has_gone():
    assert lines_of("dht.py") == [
        "the worker can replace the config: False",
        "config: {'layers': 12}",
        "samples: [100, 250]",
        "after the worker withdrew: [100]",
    ]


def test_the_service_streams_knows_its_caller_and_passes_on_an_error():
    took, holds, refused = lines_of("rpc_service.py")
    assert took == "took: ['shard-0', 'shard-1']"
    assert holds == "the client holds shard-0: True"
    assert re.fullmatch(r"refused: take failed on 12D3\w+: ValueError: only 1 left", refused)
