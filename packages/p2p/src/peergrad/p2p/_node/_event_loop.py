"""Makes a node's event loop, and finds the descriptors that the loop itself holds."""

import asyncio
import contextlib
import os
import re
import stat
from pathlib import Path
from typing import Any

from peergrad.p2p._transport._descriptors import identity_of, open_descriptors


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def descriptors_of(loop: Any) -> list[int]:
    """Returns the poller and what wakes it, given a loop that has run but has no sockets yet.

    No public method names them. Those that are not found stay open in a child, where no peer can
    notice them.
    """
    found: list[int] = []
    with contextlib.suppress(AttributeError, OSError):
        if isinstance(loop, asyncio.BaseEventLoop):
            found += (getattr(loop, name).fileno() for name in ("_ssock", "_csock", "_selector"))
        else:
            found.append(poller := loop._get_backend_id())  # noqa: SLF001
            found += _watched_by(poller)
    return found


def _watched_by(epoll: int) -> list[int]:
    """Includes the other end of each pipe. Only Linux has this list."""
    listing = Path(f"/proc/self/fdinfo/{epoll}").read_text(encoding="ascii")
    watched = [int(each) for each in re.findall(r"^tfd:\s*(\d+)", listing, re.MULTILINE)]
    pipes = {identity_of(each) for each in watched if stat.S_ISFIFO(os.fstat(each).st_mode)}
    return [each for each in open_descriptors() if each in watched or identity_of(each) in pipes]
