"""Runs the device tests and the benchmarks on this machine's accelerator, or else on the stand-in.

It needs only the checkout, torch, the packages and pytest's plugins. Every part runs even if an
earlier one fails, since time on a GPU may be short.
"""

import argparse
import subprocess
import sys

import torch

from benchmarks.harness.results import report_targets
from tools.worker import ROOT

LAYER = "benchmarks.rounds.round --device --codec fp16 --rounds 3"


def main() -> int:
    is_real = torch.accelerator.is_available()
    parts = {
        "tests": "pytest -m devices",
        "costs": "benchmarks.training.costs --parts device time",
        # The stand-in's copies of the whole layer would not fit in a small machine's memory.
        "layer": f"{LAYER} --peers 16 --layer 2048"
        if is_real
        else f"{LAYER} --peers 4 --layer 256",
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().parts
    name = torch.accelerator.current_accelerator() if is_real else "the stand-in"
    print(f"torch {torch.__version__} on {name}", flush=True)
    commands = {part: [sys.executable, "-m", *parts[part].split()] for part in chosen}
    codes = {part: subprocess.call(command, cwd=ROOT) for part, command in commands.items()}
    return report_targets({part: code == 0 for part, code in codes.items()})


if __name__ == "__main__":
    sys.exit(main())
