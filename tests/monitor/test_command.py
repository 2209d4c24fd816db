"""`peergrad monitor` beside a real run."""

import math
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from peergrad.cli import main
from peergrad.optim import load_checkpoint

ODD_NAME = 'a "b" \\ ü'
DOCS = Path(__file__).parents[2] / "docs" / "reference" / "monitor-routes.md"


def metrics_of(monitor):
    families = text_string_to_metric_families(monitor.ask("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *sorted(each.labels.values())): each.value for each in samples}


def test_it_reports_a_run_and_saves_it_so_that_a_trainer_resumes(run, tmp_path):
    folder = tmp_path / "my checkpoints"
    monitor = run.monitor(
        *("--checkpoint-dir", folder, "--checkpoint-every", 0.05, "--checkpoint-keep", 2)
    )
    assert (
        metrics_of(monitor)["peergrad_global_step",],
        monitor.json("/status.json")["peers"],
    ) == (0, [])

    first, second = trainers = [run.join(name=ODD_NAME, min_peers=2), run.join(min_peers=2)]
    for step in 2, 4, 6:
        run.train(trainers, until=step)
        monitor.status_once(lambda status, step=step: status["checkpoints"]["step"] == step)
    assert len(first.opt.status().peers) == len(first.opt.last_round.weights) == 2
    first.opt.publish(loss=1.0, norm=math.inf)
    second.opt.publish(loss=2.0)
    monitor.status_once(lambda status: status["state"] == "training")
    status = monitor.status_once(lambda status: status["values"] == {"loss": 1.5, "norm": None})
    total = first.opt.status().total_samples
    assert (status["global_step"], status["total_samples"]) == (6, total)
    assert {peer["id"]: peer["name"] for peer in status["peers"]} == {
        first.id: ODD_NAME,
        second.id: None,
    }
    assert sum(peer["contributed_samples"] for peer in status["peers"]) == total
    assert [each["step"] for each in status["rounds"]] == [6, 5, 4, 3, 2, 1]
    sent = sum(each.opt.last_round.bytes_sent for each in trainers)
    assert status["rounds"][0]["bytes_sent"] == sent > 0

    metrics = metrics_of(monitor)
    assert metrics["peergrad_global_step",] == metrics["peergrad_rounds_total",] == 6
    assert metrics["peergrad_checkpoint_step",] == 6
    assert metrics["peergrad_peers", "training"] == 2
    assert [key[1] for key in metrics if key[0] == "peergrad_run_state" and metrics[key]] == [
        "training"
    ]
    assert metrics["peergrad_value", "norm"] == math.inf
    assert metrics["peergrad_peer_value", first.id, ODD_NAME, "loss"] == 1
    fields = [*status, *status["peers"][0], *status["rounds"][0], *status["checkpoints"]]
    manual = DOCS.read_text()
    assert [
        each for each in [*fields, *(key[0] for key in metrics)] if f"`{each}`" not in manual
    ] == []

    for trainer in trainers:
        trainer.opt.close()
    status = monitor.status_once(lambda now: now["state"] == "trainers_gone")
    assert {each["activity"] for each in status["peers"]} == {"gone"}
    assert (status["global_step"], status["counted_samples_per_second"]) == (6, 0)
    assert monitor.json("/history.json")[0].keys() == {
        "time",
        "global_step",
        "throughput",
        "values",
    }

    assert monitor.ask("/status.json", Host="localhost:1").status == 200
    assert monitor.ask("/status.json", Host="[::1]:1").status == 200
    assert monitor.ask("/status.json", Host="rebound.example").status == 403
    assert monitor.ask("/status.json", "POST").status == 405
    assert monitor.ask("/../__init__.py").status == 404
    monitor.process.terminate()
    _, log = monitor.process.communicate()
    assert (monitor.process.returncode, "Traceback" in log) == (0, False)

    assert len(list(folder.glob("step-*"))) == 2
    weights = load_file(folder / "step-6" / "model.safetensors")
    torch.testing.assert_close(weights, dict(first.model.state_dict()), rtol=0, atol=0)
    heir = run.join()
    heir.opt.load_state_dict(load_checkpoint(folder))
    assert heir.opt.global_step == 6
    torch.testing.assert_close(
        heir.opt.state_dict()["optimizer"]["state"],
        first.opt.state_dict()["optimizer"]["state"],
        rtol=0,
        atol=0,
    )
    heir.train(until=7)


# torch imports numpy from C++, and drops whatever that raises.
SIGNAL_WHILE_TORCH_LOADS = """
import signal, sys
from peergrad.cli import main

def send_once(event, details):
    if event == "import" and details[0] == "numpy" and unsent:
        signal.raise_signal(unsent.pop())

unsent = [signal.Signals[sys.argv[1]]]
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(send_once)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.large
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_ends_it_while_torch_loads(run, name):
    command = [sys.executable, "-c", SIGNAL_WHILE_TORCH_LOADS, name, "monitor", "--run-id", "r"]
    command += ["--port", "0", "--initial-peers", str(run.seed.addresses[0])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert process.stdout.readline() == b""
            assert process.wait() == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--initial-peers PEER", "required: --run-id"),
        ("--run-id r", "required: --initial-peers"),
        ("--run-id= --initial-peers PEER", "--run-id is empty"),
        ("--run-id r --initial-peers=", "--initial-peers is empty"),
        ("--run-id r --initial-peers nonsense", "nonsense"),
        ("--run-id r --initial-peers PEER --port 70000", "port must be"),
        ("--run-id r --initial-peers PEER --port TAKEN", "already in use; choose another"),
        ("--run-id r --initial-peers PEER --host a..b", "--host must be"),
        ("--run-id r --initial-peers PEER --checkpoint-every 5", "--checkpoint-dir"),
        ("--run-id r --initial-peers PEER --port 0 --checkpoint-dir file", "it is a file"),
        ("--run-id r --initial-peers PEER --checkpoint-dir d --checkpoint-keep 0", "-keep must"),
        ("--run-id r --initial-peers PEER --checkpoint-dir d --checkpoint-every 0", "-every must"),
        ("--run-id r --initial-peers PEER --port 0 --secret-file missing", "missing"),
    ],
)
def test_a_mistake_gives_one_clear_line(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flags.replace("PEER", "127.0.0.1:TAKEN")
        assert main(["monitor", *flags.replace("TAKEN", str(taken.getsockname()[1])).split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
