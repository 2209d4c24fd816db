"""Hosts on one switch, each a network namespace behind a link of limited speed.

Use it inside `tools/isolate`, whose namespace holds the switch and has no way out.
"""

import subprocess
from contextlib import ExitStack

from worker_process import Worker

SWITCH_ADDRESS = "10.0.0.1"


class Switch:
    def __init__(self, *, megabits: float) -> None:
        self._limit = f"root tbf rate {megabits}mbit burst 32kb latency 50ms"
        self._hosts = 0
        _run(
            "ip link add switch type bridge",
            f"ip address add {SWITCH_ADDRESS}/24 dev switch",
            "ip link set switch up",
        )

    def start(self, command: list[str], stack: ExitStack) -> Worker:
        """On a new host, which ends with it. It must say `ready` before it uses the network."""
        worker = stack.enter_context(Worker(["unshare", "--net", *command]))
        worker.expect("ready")
        self._hosts += 1
        pid, port = worker.process.pid, f"port{self._hosts}"
        inside = f"nsenter --target {pid} --net"
        _run(
            f"ip link add {port} type veth peer name eth0 netns {pid}",
            f"ip link set {port} master switch up",
            f"tc qdisc add dev {port} {self._limit}",
            f"{inside} ip address add 10.0.0.{self._hosts + 1}/24 dev eth0",
            f"{inside} ip link set lo up",
            f"{inside} ip link set eth0 up",
            f"{inside} tc qdisc add dev eth0 {self._limit}",
        )
        return worker


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
