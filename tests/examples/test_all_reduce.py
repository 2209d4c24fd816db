import re

import pytest

pytestmark = pytest.mark.examples


def test_two_processes_print_the_same_weighted_mean(start):
    first = start("all_reduce.py", "--value", 1, "--codec", "fp16")
    options = "--value", 4, "--weight", 2, "--codec", "fp16", "--initial-peers", first.address()
    second = start("all_reduce.py", *options)
    outputs = first.finish(), second.finish()
    [(_, mean)] = {re.search(r"Round (\w+): the mean is (\S+),", each).groups() for each in outputs}
    assert mean == "3"
    for output in outputs:
        shares = re.findall(r"gave (\S+) with a weight of (\S+)", output)
        assert sorted(shares) == [("1", "1"), ("4", "2")]
        sent = int(re.search(r"after (\S+) bytes", output)[1].replace(",", ""))
        assert sent == pytest.approx(2e6, rel=0.02)  # Two bytes for each of a million values.
