"""This module runs peergrad and its rivals away from any real network."""

import os
import subprocess
import sys
import venv
from collections.abc import Collection
from pathlib import Path

from tools.worker import ROOT

RIVALS = ROOT / ".hatch" / "rivals"
ISOLATED = "PEERGRAD_BENCHMARK_IS_ISOLATED"


def python_for(system: str) -> str:
    return sys.executable if system in ("peergrad", "cipher") else str(RIVALS / "bin/python")


def isolate(systems: Collection[str] = ()) -> None:
    """Starts this program again in a network namespace with no way out, and returns only there."""
    if ISOLATED in os.environ:
        return
    if set(systems) - {"peergrad"}:
        _install()
    wrapper = str(ROOT / "tools/isolate")
    command = [wrapper, sys.executable, *sys.orig_argv[1:]]
    os.execve(wrapper, command, os.environ | {ISOLATED: "1"})


def _install() -> None:
    """The rivals get an environment of their own, since hivemind pins packages that we use too."""
    wanted, installed = Path(__file__).with_name("rivals.txt"), RIVALS / "rivals.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        venv.create(RIVALS, with_pip=True, clear=True)
        subprocess.run([RIVALS / "bin/pip", "install", "--quiet", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
