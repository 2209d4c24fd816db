"""Trains with real processes on loopback while peers are killed and join every few seconds.

The seed restarts, and one trainer is suspended for minutes, as a laptop is. That one, two steady
trainers and the monitor last throughout, and are measured.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate
from benchmarks.soak import peer
from benchmarks.soak.trends import Trends

TICK_SECONDS, ANSWER_SECONDS = 4.0, 30.0
# In each cycle of five minutes, the seed restarts once, and the laptop sleeps for two minutes.
CYCLE_TICKS, SEED_TICK, SLEEP_TICKS = 75, 10, range(30, 60)
MAX_VISITORS = 3
MAX_LINES_PER_EVENT = 1
SLACK = {"MB": 0, "threads": 1, "descriptors": 2, "DHT records": 5, "seconds a step": 0.1}

# A fork spares each new peer the seconds that importing torch takes.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([peer.__name__, "torch._dynamo"])


class SoakProcess:
    """Runs one of the functions in `peer`."""

    def __init__(self, role: Callable[[Path, Connection], None], log: Path) -> None:
        self.log = log
        self._pipe, theirs = _processes.Pipe()
        self._process = _processes.Process(target=role, args=[log, theirs])
        self._process.start()
        theirs.close()
        self.handle = psutil.Process(self._process.pid)

    def measure(self) -> dict[str, float]:
        self._pipe.send(True)
        if not self._pipe.poll(ANSWER_SECONDS):
            raise TimeoutError(f"{self.log.stem} does not answer")
        return {
            "MB": self.handle.memory_info().rss // 10**6,
            "threads": self.handle.num_threads(),
            "descriptors": self.handle.num_fds(),
            **self._pipe.recv(),
        }

    def kill(self) -> None:
        has_failed = not self._process.is_alive()
        self._process.kill()
        self._process.join()
        self._pipe.close()
        if has_failed:
            raise RuntimeError(f"{self.log.stem} has ended by itself")


class ProcessSoak:
    """Holds the processes, and disturbs them once a tick."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._random = folder, random.Random(0)
        self._seed = SoakProcess(peer.serve_as_seed, folder / "seed.log")
        self._visitors: list[SoakProcess] = []
        roles = dict.fromkeys(["first", "second", "laptop"], peer.train) | {"monitor": peer.monitor}
        self.lasting = {
            name: SoakProcess(role, folder / f"{name}.log") for name, role in roles.items()
        }
        self.trends = Trends(SLACK)

    def tick(self, number: int) -> None:
        phase, laptop = number % CYCLE_TICKS, self.lasting["laptop"]
        for name, each in self.lasting.items():
            if each is not laptop or phase - 1 not in SLEEP_TICKS:
                self.trends.add(name, each.measure())
        if phase == SEED_TICK:
            self._seed.kill()
            self._seed = SoakProcess(peer.serve_as_seed, self._seed.log)
        if phase == SLEEP_TICKS.start:
            laptop.handle.suspend()
        elif phase == SLEEP_TICKS.stop:
            laptop.handle.resume()
        if self._random.randrange(MAX_VISITORS) < len(self._visitors):
            self._visitors.pop(self._random.randrange(len(self._visitors))).kill()
        else:
            self._visitors.append(SoakProcess(peer.train, self._folder / "visitors.log"))

    def close(self) -> None:
        with ExitStack() as stack:
            for each in self._seed, *self._visitors, *self.lasting.values():
                stack.callback(each.kill)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the peers' logs")
    options = parser.parse_args()
    isolate()
    ticks = max(round(options.minutes * 60 / TICK_SECONDS), 1)
    with ExitStack() as stack:
        folder = options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()), "logs")
        folder.mkdir()
        soak = ProcessSoak(folder)
        stack.callback(soak.close)
        for number in range(ticks):
            time.sleep(TICK_SECONDS)
            soak.tick(number)
        targets = soak.trends.report()
        lines = max(len(each.log.read_text().splitlines()) for each in soak.lasting.values())
    print(f"\nThere were {ticks:,} kills and joins, and the longest log has {lines:,} lines.")
    targets["at most a line of log for each kill or join"] = lines <= MAX_LINES_PER_EVENT * ticks
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
