"""The examples with remote modules learn, through kills and as one process would."""

import re

import pytest

pytestmark = pytest.mark.examples


def test_the_language_model_keeps_learning_while_its_experts_are_killed(start):
    output = start("remote_experts.py", "--steps", 90, "--kill-every", 30, "--servers", 3).finish()
    first, second, third = map(float, re.findall(r"the loss is (\S+)", output))
    assert first > second > third
    assert output.count("Killing server") == 2
    assert "a backward pass goes on without" in output


def test_a_prompt_that_is_tuned_through_three_servers_is_that_of_one_process(start):
    output = start("prompt_tuning.py", "--steps", 4).finish()
    (before, after), local = re.findall(r"the loss went from (\S+) to (\S+)", output)
    assert ((before, after), float(after) < float(before) - 0.3) == (local, True)
    assert float(re.search(r"differ by at most (\S+)", output)[1]) < 1e-5
