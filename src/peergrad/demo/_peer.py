"""This is a peer process of the demo. It runs until it is killed.

Stdin carries its job on a line, the text, whose size is the argument, and a line when it may begin.
"""

import logging
import os
import sys
import threading

from peergrad.demo._invitation import DemoAccess
from peergrad.demo._messages import Message, PeerJob, PeerLogged, decode, encode
from peergrad.dht import DHT


class _LogToParent(logging.Handler):
    """Sends logs to the parent. On stderr they would break up its bars, and name no peer."""

    def emit(self, record: logging.LogRecord) -> None:
        _report(PeerLogged(text=self.format(record)))


def main() -> None:
    job, size = decode(sys.stdin.buffer.readline()), int(sys.argv[1])
    assert isinstance(job, PeerJob)
    text = bytearray(sys.stdin.buffer.read(size))
    logging.getLogger().addHandler(_LogToParent())

    # On Windows, numpy's import hangs while another thread reads stdin, so the watch comes after.
    from peergrad.demo._pipeline import DemoStageTrainer
    from peergrad.demo._training import DemoTrainer

    may_begin = threading.Event()
    parent_watch = threading.Thread(target=_follow_parent, args=[may_begin], daemon=True)
    parent_watch.start()
    options = DemoAccess(secret=job.secret, is_open=job.is_open).options()
    make_trainer = DemoStageTrainer if job.config.stages else DemoTrainer
    with DHT(job.seeds, **options) as dht, make_trainer(job, dht, text) as trainer:
        _report(trainer.joined())
        may_begin.wait()
        for progress in trainer.train():
            _report(progress)
        _report(trainer.outcome())
        parent_watch.join()  # A late replacement still needs somebody to load the state from.


def _follow_parent(may_begin: threading.Event) -> None:
    """Stdin closes however the parent ends, even by SIGKILL."""
    while os.read(sys.stdin.fileno(), 1):
        may_begin.set()
    os._exit(1)


def _report(message: Message) -> None:
    try:
        sys.stdout.write(encode(message) + "\n")  # One write, since any thread may log.
        sys.stdout.flush()
    except BrokenPipeError:  # The parent has gone, and the watch has yet to see it.
        os._exit(1)


if __name__ == "__main__":
    main()
