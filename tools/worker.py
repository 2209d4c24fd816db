"""A benchmark or a test directs its child processes by lines of JSON."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent
ANSWER_SECONDS = 300


class Worker:
    """Starts a child with one torch thread, and ends it with all that it started.

    The child can import `benchmarks` and `tools`, whatever its environment and working directory.
    """

    def __init__(self, command: list[str]) -> None:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path},
            start_new_session=True,
        )

    def send(self, command: str) -> None:
        assert self.process.stdin is not None
        self.process.stdin.write(command.encode() + b"\n")

    def expect(self, name: str, seconds: float = ANSWER_SECONDS) -> Any:
        assert self.process.stdout is not None
        if not select.select([self.process.stdout], [], [], seconds)[0]:
            raise TimeoutError(f"a worker did not say {name!r} within {seconds:.0f} s")
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"a worker ended with status {self.process.wait()}")
        return json.loads(line)[name]

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self.process.stdout is not None
        if not self.process.stdout.closed:  # A worker on a host has its `Internet` as an owner too.
            self.kill()
            self.process.communicate()


def say(**fields: Any) -> None:
    """Answers the parent's `expect`."""
    print(json.dumps(fields), flush=True)


def wait_for_command() -> str:
    """Returns what the parent sends next, or exits if the parent has gone."""
    return sys.stdin.readline().strip() or sys.exit(1)
