"""This module makes Linux network namespaces, and runs commands in them."""

import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

from tools.worker import Worker

COMMAND_SECONDS = 60


class Namespace:
    """Runs commands in the network namespace of the process `pid`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def command(self, argv: Sequence[str]) -> list[str]:
        return ["nsenter", f"--target={self.pid}", "--net", *argv]

    def run(self, command: str | Sequence[str]) -> str:
        """Returns the output, or raises if it fails. A string is split at its spaces."""
        argv = self.command(command.split() if isinstance(command, str) else command)
        return subprocess.check_output(argv, text=True, timeout=COMMAND_SECONDS)

    def configure(self, *commands: str) -> None:
        for command in commands:
            self.run(command)


def create_namespace(stack: ExitStack) -> Namespace:
    """Its holder ends with `stack`, or with this process, since it waits for our input."""
    hold = ["unshare", "--net", "sh", "-c", """echo '{"ready": true}' && exec cat"""]
    holder = stack.enter_context(Worker(hold))
    holder.expect("ready")
    namespace = Namespace(holder.process.pid)
    namespace.run("ip link set lo up")
    return namespace
