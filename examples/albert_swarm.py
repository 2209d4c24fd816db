"""A monitor and five ALBERT trainers on this machine. One is killed in mid-round; four go on.

python examples/albert_swarm.py --checkpoint-dir checkpoints

Other flags, such as --data, go to the trainers.
"""

import argparse
import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from peergrad.dht import DHT

ALBERT = [sys.executable, Path(__file__).with_name("albert.py")]
MONITOR = [Path(sys.executable).with_name("peergrad"), "monitor", "--run-id", "albert", "--port", 0]

parser = argparse.ArgumentParser(description="Runs a swarm that loses one of its five trainers.")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--checkpoint-dir", metavar="FOLDER", help="where the monitor saves the run")
arguments, trainer_flags = parser.parse_known_args()


def start(*command):
    process = subprocess.Popen(
        [*map(str, command), "--initial-peers", str(seed.addresses[0])],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    cleanup.enter_context(process)
    cleanup.callback(process.terminate)
    return process


def start_trainer(name, *flags):
    return start(*ALBERT, "--name", name, "--steps", arguments.steps, *flags, *trainer_flags)


def first_line(process):
    return process.stdout.readline().strip() or sys.exit(process.wait())


with DHT() as seed, ThreadPoolExecutor(4) as readers, ExitStack() as cleanup:
    saving = ["--checkpoint-dir", arguments.checkpoint_dir, "--checkpoint-every", 10]
    monitor = start(*MONITOR, *saving if arguments.checkpoint_dir else [])
    # It comes first and waits for five, so that it is surely part of the run.
    doomed = start_trainer("doomed", "--min-peers", 5, "--die-at", arguments.steps // 3)
    print(welcome := first_line(monitor), flush=True)
    first_line(doomed)
    trainers = [start_trainer(f"trainer {number}", "--min-peers", 4) for number in range(1, 5)]
    outputs = [readers.submit(each.stdout.read) for each in [doomed, *trainers[1:]]]
    for line in trainers[0].stdout:
        print(line, end="", flush=True)
    digests = [line.split()[-1], *(each.result().split()[-1] for each in outputs[1:])]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{welcome.split()[-1]}status.json") as answer:
        run = json.load(answer)

print("Peers in the last rounds:", *(each["contributors"] for each in reversed(run["rounds"])))
for each in run["exclusions"]:
    print(f"At step {each['last_step']}, {each['name']} was left out: {each['reason']}")
print(f"The doomed trainer ended with status {doomed.returncode}")
print("The other four ended with the weights", *digests)
sys.exit(0 if len(set(digests)) == 1 else "They differ")
