"""Two peers of each training example learn, and end with the same weights."""

import re

import pytest

pytestmark = pytest.mark.examples

# A guess gets 0.69 for the circle. For bytes it gets 5.5, and their frequencies alone give about 3.
CIRCLE_LOSS, BYTES_LOSS = 0.3, 3.5


def agreed_losses(steps, *programs):
    """The held-out loss of each process, once all are at `steps` with one digest."""
    output = "\n".join(program.finish() for program in programs)
    losses = re.findall(rf"Step {steps}: the held-out loss is (\S+)", output)
    digests = re.findall(r"Digest of the weights: (\w{16})", output)
    assert digests == digests[:1] * len(losses)
    return list(map(float, losses))


@pytest.mark.parametrize(
    ("example", "limit"),
    [
        ("training_loop.py", CIRCLE_LOSS),
        ("lightning_trainer.py", CIRCLE_LOSS),
        ("hf_trainer.py", BYTES_LOSS),
    ],
)
def test_two_peers(start, example, limit):
    first = start(example, "--steps", 30)
    second = start(example, "--steps", 30, "--initial-peers", first.address())
    ours, theirs = agreed_losses(30, first, second)
    assert max(ours, theirs) < limit


def test_the_same_command_resumes_after_a_kill_and_then_knows_that_the_run_is_over(start, tmp_path):
    command = "training_loop.py", "--steps", 200, "--min-peers", 1, "--checkpoint-dir", "saved"
    first = start(*command)
    while not list(tmp_path.glob("saved/step-*")):
        first.expect(r"step \d+:")
    first.kill()
    second, over = start(*command).finish(), start(*command).finish()
    assert "step 1:" not in second
    assert "step 200:" in second
    assert "samples from" not in over
    assert second.splitlines()[-1] == over.splitlines()[-1]


def test_two_peers_train_with_muon_and_diloco(start):
    command = "muon_diloco.py", "--steps", 4, "--inner-steps", 15
    first = start(*command)
    ours, theirs = agreed_losses(4, first, start(*command, "--initial-peers", first.address()))
    assert ours == theirs < BYTES_LOSS


def test_a_peer_of_two_ranks_trains_with_a_plain_one(start, torchrun):
    ranks = torchrun("torchrun_peer.py", "--steps", 30)
    plain = start("training_loop.py", "--steps", 30, "--initial-peers", ranks.address())
    losses = agreed_losses(30, ranks, plain)
    assert len(losses) == 3
    assert max(losses) < CIRCLE_LOSS


def test_two_peers_fine_tune_with_lora(start, tmp_path):
    """It downloads distilgpt2, unless that is in the cache."""
    text = "".join(f"Peer {peer} has left round {peer * 7}.\r\n" for peer in range(200))
    for encoding in "utf-8-sig", "utf-8":
        (tmp_path / encoding).write_text(text, encoding)
    command = "lora_diloco.py", "--steps", 2, "--inner-steps", 3
    first = start(*command, "--data", "utf-8-sig", "--output", "adapters")
    before = float(first.expect(r"Before training, the held-out loss is (\S+)")[1])
    second = start(*command, "--data", "utf-8", "--initial-peers", first.address())
    ours, theirs = agreed_losses(2, first, second)
    assert ours == theirs < before - 0.1
    assert (tmp_path / "adapters/adapter_model.safetensors").exists()
