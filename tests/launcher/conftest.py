"""The launcher runs as users run it, in a folder and a home of its own."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

COMMAND = Path(sys.executable).with_name("peergrad")


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ["XDG_STATE_HOME", *(each for each in os.environ if each.startswith("PEERGRAD_"))]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def launch():
    """Starts `peergrad run` on a script with that text. Its output can be read by the line."""
    with ExitStack() as stack:
        # Under `nohup`, the launcher would inherit that SIGHUP is ignored.
        stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL))

        def launch(text, *flags, arguments=(), name="train.py", stdout=subprocess.PIPE):
            Path(name).write_text("import os, signal, sys\n" + textwrap.dedent(text))
            command = [COMMAND, "run", *map(str, flags), "--", name, *arguments]
            pipes = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": subprocess.PIPE}
            launcher = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(launcher.kill)
            return launcher

        yield launch
