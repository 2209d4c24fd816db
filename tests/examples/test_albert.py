"""ALBERT with a monitor and five trainers, one of which is killed in mid-round."""

import re

import pytest
from safetensors import safe_open

pytestmark = pytest.mark.examples


@pytest.mark.timeout(600)
def test_four_trainers_go_on_and_agree_and_a_sixth_resumes_from_the_monitors_checkpoint(
    start, tmp_path
):
    swarm = start("albert_swarm.py", "--steps", 15, "--checkpoint-dir", "saved runs")
    output = swarm.finish()
    losses = [float(each) for each in re.findall(r"Step \d+: loss (\S+)", output)]
    assert losses[-1] < 4.6 < 5.3 < losses[0]
    assert "Step 15:" in output
    assert "peers in the run 'albert': 5" in output
    assert "The doomed trainer ended with status -9" in output
    assert "doomed was left out: it was dropped after an aborted attempt" in output
    digests = re.search("four ended with the weights (.*)", output)[1].split()
    assert (len(digests), len(set(digests))) == (4, 1)

    step = max(map(int, re.findall(r"saved .*step-(\d+)", output)))
    with safe_open(tmp_path / f"saved runs/step-{step}/model.safetensors", "pt") as weights:
        assert weights.get_tensor("albert.embeddings.word_embeddings.weight").shape == (257, 64)
    resumed = start("albert.py", "--steps", 16, "--resume", "saved runs").finish()
    assert int(re.search(r"at step (\d+)", resumed)[1]) >= step
    assert "Step 16:" in resumed
