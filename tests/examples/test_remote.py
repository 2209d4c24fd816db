"""The examples with remote modules learn, through kills and as one process would."""

import re
import sys
from pathlib import Path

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


def test_a_decoder_that_is_tuned_in_stages_is_exported_for_from_pretrained(start, tmp_path):
    """It has SmolLM2's tokenizer and its tied head, and is small enough for CI."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sizes = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 32, "num_hidden_layers": 3}
    config, tokenizer = (
        AutoConfig.from_pretrained(name, **sizes),
        AutoTokenizer.from_pretrained(name),
    )
    (before := AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path / "small")
    tokenizer.save_pretrained(tmp_path / "small")
    launcher = (
        Path(sys.executable).with_name("peergrad"),
        "run",
        "--peers",
        2,
        "--",
        "pipeline_finetune.py",
    )
    output = start(
        *launcher, "--model", "small", "--stages", 2, "--steps", 3, "--output", "tuned"
    ).finish()

    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    words = ["river", "stone", "window", "garden", "letter", "engine", "summer", "bridge"]
    texts = [f"river and {each}, in reverse: {each} and river." for each in words]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    with torch.no_grad():
        earlier, loss = (
            each(**inputs, labels=labels).loss.item() for each in (before.float(), tuned)
        )
    assert (
        list(map(float, re.findall(r"held-out loss is (\S+)", output)))
        == [pytest.approx(loss, abs=1e-3)] * 2
    )
    assert loss < earlier
    assert tuned.lm_head.weight is tuned.model.embed_tokens.weight
