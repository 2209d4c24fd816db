"""Ends all the processes that one start of a script has led to, even if the launcher is killed.

They are known by a mark in their environment. A process group would miss torchrun's ranks, which
have sessions of their own, and a list of children would miss those whose parent has died. The guard
is a process that waits for its input to end, which it does when the launcher closes it or dies.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time

import psutil

# A process may start another just before it is killed, and one with a GPU takes a while to go.
SWEEP_SECONDS = 30.0
PAUSE_SECONDS = 0.05


class Guard:
    """Add `mark` to the environment of the process that is to be guarded."""

    def __init__(self) -> None:
        # The name differs and not the value, so that a launcher within a script adds to our mark.
        name = f"PEERGRAD_LAUNCH_{secrets.token_hex(8).upper()}"
        self.mark = {name: "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, name],  # As a file, it imports nothing of peergrad.
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def close(self) -> None:
        """Returns once no marked process is left."""
        self._process.communicate()


def _kill_marked(name: str) -> None:
    give_up_at = time.monotonic() + SWEEP_SECONDS
    while marked := [
        p for p in psutil.process_iter(["environ"]) if name in (p.info["environ"] or ())
    ]:
        if time.monotonic() > give_up_at:
            pids = ", ".join(str(process.pid) for process in marked)
            sys.exit(f"peergrad run: these processes of the script do not end: {pids}")
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # A service manager sends these to all at once.
        signal.signal(number, signal.SIG_IGN)
    while os.read(sys.stdin.fileno(), 1):
        pass
    _kill_marked(sys.argv[1])
