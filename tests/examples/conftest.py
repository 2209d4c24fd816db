"""Starts the examples as their users would. Run these tests with `hatch run test-examples`."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def pytest_ignore_collect(collection_path, config):
    """Importing the frameworks takes seconds, which a run that leaves them out should not pay."""
    markers = config.option.markexpr
    is_wanted = not markers or re.search(r"(?<!not )\bexamples\b", markers)
    return (collection_path.name.startswith("test_adapters") and not is_wanted) or None


class Program:
    """A Python process. Its stdout and stderr go to a file, so it never waits for a reader."""

    def __init__(self, arguments, folder, log):
        self._log = log
        self._position = 0
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=folder,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def expect(self, pattern):
        """Waits for the next whole line that has `pattern`, and returns the match."""
        while True:
            has_ended = self.process.poll() is not None
            lines = self.output.split("\n")[:-1]
            for line in lines[self._position :]:
                self._position += 1
                if match := re.search(pattern, line):
                    return match
            assert not has_ended, f"it ended with no line like {pattern!r}:\n{self.output}"
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=0.02)

    def address(self):
        return self.expect(r"Join through (\S+)")[1]

    def finish(self):
        """Waits for a clean exit, and returns all that it printed."""
        assert self.process.wait() == 0, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def kill(self):
        """With its children, such as the ranks that torchrun starts in sessions of their own."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    """`start("training_loop.py", "--steps", 5)` runs it in `tmp_path`, until the test ends.

    An argument that names a file in `examples` becomes its path, so `start("-m", ...)` works too.
    """
    programs = []

    def start(*arguments):
        paths = {path.name: path for path in EXAMPLES.glob("*.py")}
        log = tmp_path / f"program-{len(programs)}.log"
        programs.append(Program([paths.get(each, each) for each in arguments], tmp_path, log))
        return programs[-1]

    yield start
    for program in programs:
        program.kill()
        print(program.process.args, program.output, sep="\n")  # Shown if the test has failed.


@pytest.fixture
def torchrun(start):
    """Like `start`, with two ranks."""
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return partial(start, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting)
