"""Running the systems that peergrad is compared with."""

import os
import subprocess
import sys
import venv
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
RIVALS = HERE.parent / ".hatch" / "rivals"


def python_for(system: str) -> str:
    return sys.executable if system == "peergrad" else str(RIVALS / "bin/python")


def restart_isolated(systems: Collection[str]) -> NoReturn:
    """Runs this program again with `--isolated`, in a network namespace with no way out."""
    if set(systems) != {"peergrad"}:
        _install()
    isolate = str(HERE.parent / "tools/isolate")
    os.execv(isolate, [isolate, sys.executable, *sys.argv, "--isolated"])


def _install() -> None:
    """They get an environment of their own, since hivemind pins packages that we use too."""
    wanted, installed = HERE / "rivals.txt", RIVALS / "rivals.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        venv.create(RIVALS, with_pip=True, clear=True)
        subprocess.run([RIVALS / "bin/pip", "install", "--quiet", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
