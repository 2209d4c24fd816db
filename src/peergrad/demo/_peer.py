"""A peer process of the demo. Its arguments are its job and the size of the text on stdin."""

import os
import sys
import threading

from peergrad.demo._messages import Job, Message, decode, encode
from peergrad.dht import DHT


def main() -> None:
    job, size = decode(sys.argv[1]), int(sys.argv[2])
    assert isinstance(job, Job)
    text = bytearray(sys.stdin.buffer.read(size))
    threading.Thread(target=_end_with_parent, daemon=True).start()

    from peergrad.demo._training import train  # Slow to import, so the watch comes first.

    with DHT(job.seed_address) as dht:
        _report(train(job, dht, text, _report))


def _end_with_parent() -> None:
    """Stdin closes however the parent ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _report(message: Message) -> None:
    print(encode(message), flush=True)


if __name__ == "__main__":
    main()
