"""Ends all the processes that one start of a script has led to, even if the launcher is killed.

They are known in three ways, since each misses some. A mark in the environment is erased by a
process that sets its title. The script's session lacks torchrun's ranks, which have their own, and
the descendants of those lack any whose parent has died. The guard is a process that waits for its
input to end, which it does when the launcher closes it or dies.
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
# These free shared memory once its users have died, and then end by themselves.
TRACKERS, TRACKER_SECONDS = ("multiprocessing.resource_tracker", "torch_shm_manager"), 5.0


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

    def add_session(self, leader: int) -> None:
        assert self._process.stdin is not None
        os.write(self._process.stdin.fileno(), b"%d\n" % leader)

    def close(self) -> None:
        """Returns once no guarded process is left."""
        self._process.communicate()


def _kill_guarded(mark: str, sessions: set[int]) -> None:
    began = time.monotonic()
    while guarded := _find_guarded(mark, sessions):
        if (waited := time.monotonic() - began) > SWEEP_SECONDS:
            pids = ", ".join(str(process.pid) for process in guarded)
            sys.exit(f"peergrad run: these processes of the script do not end: {pids}")
        for process in guarded:
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if waited > TRACKER_SECONDS or not any(name in command for name in TRACKERS):
                    process.kill()
        time.sleep(PAUSE_SECONDS)


def _find_guarded(mark: str, sessions: set[int]) -> set[psutil.Process]:
    found, zombies = set(), set()
    for process in psutil.process_iter(["environ", "status"]):
        with contextlib.suppress(psutil.Error, OSError):
            is_in_session = sys.platform != "win32" and os.getsid(process.pid) in sessions
            if process.info["status"] == psutil.STATUS_ZOMBIE:
                zombies.add(process)
            elif is_in_session or mark in (process.info["environ"] or ()):
                found |= {process, *process.children(recursive=True)}
    return found - zombies


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # A service manager sends these to all at once.
        signal.signal(number, signal.SIG_IGN)
    _kill_guarded(sys.argv[1], set(map(int, sys.stdin.buffer.read().split())))
