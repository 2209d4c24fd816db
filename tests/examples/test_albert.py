"""ALBERT with a monitor and five trainers, one of which is killed in mid-round."""

import re

import pytest
from safetensors import safe_open

pytestmark = [pytest.mark.examples, pytest.mark.timeout(600)]

MONITOR = ["-c", "from peergrad.cli import main; main()", "monitor", "--port", 0]


def test_after_one_is_killed_in_mid_round_four_trainers_go_on_and_agree(start):
    output = start("albert_swarm.py", "--steps", 15).finish()
    losses = [float(each) for each in re.findall(r"Step \d+: loss (\S+)", output)]
    assert losses[-1] < 4.8 < 5.3 < losses[0]
    assert "Step 15:" in output
    assert re.search("Peers in the last rounds:.* 5 .*4", output)
    assert "The doomed trainer ended with status -9" in output
    assert "doomed was left out: it was dropped after an aborted attempt" in output
    digests = re.search("four ended with the weights (.*)", output)[1].split()
    assert (len(digests), len(set(digests))) == (4, 1)


def test_a_trainer_resumes_from_what_the_monitor_saved(start, tmp_path):
    trainer = start("albert.py", "--steps", 10**6)
    flags = ["--run-id", "albert", "--initial-peers", trainer.address()]
    monitor = start(*MONITOR, *flags, "--checkpoint-dir", "saved runs")
    step = int(monitor.expect(r"saved .*step-(\d+)")[1])
    trainer.kill()
    with safe_open(tmp_path / f"saved runs/step-{step}/model.safetensors", "pt") as weights:
        assert weights.get_tensor("albert.embeddings.word_embeddings.weight").shape == (257, 64)
    output = start("albert.py", "--steps", step + 1, "--checkpoint-dir", "saved runs").finish()
    assert re.findall(r"(?i)step (\d+)", output) == [str(step), str(step + 1)]
