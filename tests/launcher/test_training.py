"""One script trains as several local peers, and as one peer of several ranks."""

import json
import re
import urllib.request

import pytest

TRAIN = """
import torch
import torch.distributed as dist
from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous

model, group = torch.nn.Linear(4, 1), None
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
    model, group = torch.nn.parallel.DistributedDataParallel(model), dist.group.WORLD
dht = DHT.from_env() if group is None or dist.get_rank() == 0 else None
inner, strategy = torch.optim.SGD(model.parameters(), lr=0.1), Synchronous(target_batch_size=16)
options = {"run_id": "my run", "min_peers": 2, "total_steps": 5, "process_group": group}
with Optimizer(inner, dht, strategy=strategy, **options) as opt:
    while not opt.finished:
        model(torch.randn(4, 4)).square().mean().backward()
        opt.step(batch_size=4)
        opt.zero_grad()
    print(f"{opt.global_step} {next(model.parameters()).tolist()}\\n", end="")
    sys.stdin.read()
"""


def test_a_local_peer_that_fails_stops_the_others(launch):
    text = "sys.exit(3) if os.environ['PEERGRAD_LOCAL_PEER'] == '1' else signal.pause()"
    launcher = launch(text, "--peers", 3)
    assert "peer 1 ended with status 3" in launcher.communicate()[1]
    assert launcher.returncode == 3


@pytest.mark.large
def test_local_peers_ignore_the_swarm_that_the_environment_names(launch, monkeypatch):
    monkeypatch.setenv("PEERGRAD_INITIAL_PEERS", "127.0.0.1:1")
    monkeypatch.setenv("PEERGRAD_OPEN", "1")
    text = "from peergrad.dht import DHT; print(DHT.from_env().node.core.is_open)"
    assert launch(text, "--peers", 1).communicate() == ("False\n", "")


@pytest.mark.large
@pytest.mark.parametrize("ranks", [None, 2])
def test_local_peers_train_one_model_beside_a_monitor(launch, ranks):
    launcher = launch(TRAIN, "--peers", 2, *["--nproc-per-node", ranks] if ranks else [])
    ends = [launcher.stdout.readline() for _ in range(2 * (ranks or 1))]
    assert len(set(ends)) == 1
    assert ends[0].startswith("5 [[")
    said = (re.search(r"the monitor of 'my run' is at (\S+)", line) for line in launcher.stderr)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(next(filter(None, said))[1] + "status.json") as answer:
        assert json.load(answer)["global_step"] == 5
    assert "Traceback" not in launcher.communicate()[1]
    assert launcher.returncode == 0


@pytest.mark.large
@pytest.mark.parametrize("status", [2, 7])
def test_the_status_of_a_failed_rank_comes_through_torchrun(launch, status):
    text = f"sys.exit({status}) if os.environ['RANK'] == '1' else signal.pause()"
    launcher = launch(text, "--nproc-per-node", 2, "--max-restarts", 0)
    errors = launcher.communicate()[1]
    assert (launcher.returncode, "not started again" in errors) == (status, status != 2)


@pytest.mark.large
def test_torchrun_takes_none_of_the_scripts_flags_for_its_own(launch):
    words = ["--r", "8", "--log", "--", "-m"]
    launcher = launch("print(sys.argv[1:])", "--nproc-per-node", 1, arguments=words)
    assert launcher.communicate()[0] == f"{words}\n"


@pytest.mark.large
def test_sigterm_reaches_every_rank(launch):
    launcher = launch(
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready\\n", end="")
        signal.sigwait([signal.SIGTERM])
        print("saved\\n", end="")
        """,
        *("--nproc-per-node", 2),
    )
    assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
    launcher.terminate()
    assert (launcher.communicate()[0], launcher.returncode) == ("saved\n" * 2, 143)
