"""The manual's way from one machine to four, with its lines as they are printed."""

import configparser
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tools.netns import hosts

pytestmark = pytest.mark.namespaces

PAGE = (Path(__file__).parents[2] / "docs/deploy.md").read_text(encoding="utf-8")
[JOINING] = re.findall(r"^dht = DHT.from_env.*$", PAGE, re.MULTILINE)
[HANDLER] = re.findall(r"`(signal\.signal\(.*)`", PAGE)
# A trial ends by itself. A trainer reports each step, until it is stopped.
TRAIN = f"""
import json, os, signal, sys, time, torch
from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous

{HANDLER}
{JOINING}
is_trial = "PEERGRAD_LOCAL_PEER" in os.environ
model = torch.nn.Linear(4, 1)
with Optimizer(
    torch.optim.SGD(model.parameters(), lr=0.1),
    dht,
    run_id="my-run",
    strategy=Synchronous(target_batch_size=16),
    min_peers=2,
    total_steps=3 if is_trial else None,
    checkpoint_dir=None if is_trial else f"checkpoints/{{dht.peer_id}}",
    on_step=lambda opt: print(json.dumps({{"step": [opt.global_step, model.bias.item()]}})),
) as opt:
    while not opt.finished:
        time.sleep(0.1)
        model(torch.randn(4, 4)).square().mean().backward()
        opt.step(batch_size=4)
        opt.zero_grad()
"""
READ_STATUS = """
import urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(direct.open("http://127.0.0.1:8470/status.json").read().decode())
"""


def steps_of(trainer, count):
    return dict(trainer.expect("step", 120) for _ in range(count))


@pytest.mark.usefixtures("_can_make_namespaces")
def test_a_trial_and_then_a_seed_a_monitor_and_two_trainers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("train.py").write_text(TRAIN)
    unit = configparser.ConfigParser()
    unit.read_string(re.findall(r"```ini\n(.*?)```", PAGE, re.DOTALL)[0])
    trial, secret, seeding, watching, training, *_ = re.findall(r"^peergrad .*", PAGE, re.MULTILINE)

    with hosts.Internet(round_trip=0.02) as internet:
        public, office = internet.add_host(), internet.add_host(nat="preserving")
        homes = [internet.add_host(nat="preserving") for _ in range(2)]

        def words(line):
            _, *arguments = shlex.split(line.replace("seed.example", public.ip))
            return [str(Path(sys.executable).with_name("peergrad")), *arguments]

        assert homes[0].run(words(trial)).count('{"step": [3,') == 2
        public.run(words(secret))
        assert b"/tcp/4001/" in public.start(words(seeding)).process.stdout.readline()
        assert b"The monitor is at" in office.start(words(watching)).process.stdout.readline()
        lines = training, unit["Service"]["ExecStart"]
        trainers = [home.start(words(line)) for home, line in zip(homes, lines, strict=True)]
        assert steps_of(trainers[0], 20) == steps_of(trainers[1], 20)
        status = json.loads(office.run([sys.executable, "-c", READ_STATUS]))
        assert [peer["activity"] for peer in status["peers"]] == ["training"] * 2

        service = trainers[1].process
        service.terminate()
        assert service.wait(60) == unit["Service"].getint("SuccessExitStatus")
        saved = [int(each.name[5:]) for each in Path("checkpoints").glob("*/step-*")]
        assert max(saved) >= 20
