"""Keeps the sockets of the ranks' group out of forked children.

A child that held them would hide the death of its rank from the others. gloo does not name its
sockets, but each group has a poller of its own, and Linux lists what that watches.
"""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLLER = "anon_inode:[eventpoll]"
# The link has the socket's inode, so it no longer matches once the socket has been closed.
_links: dict[int, str] = {}


@contextmanager
def keeping_out_of_forks() -> Iterator[None]:
    """Covers the gloo group that the block makes."""
    before = _pollers()
    yield
    for poller in _pollers() - before:
        with suppress(OSError):
            listing = Path(f"/proc/self/fdinfo/{poller}").read_text(encoding="ascii")
            for descriptor in map(int, re.findall(r"^tfd:\s*(\d+)", listing, re.MULTILINE)):
                if (link := _link_of(descriptor)).startswith("socket:"):
                    _register_hook()
                    _links[descriptor] = link


@functools.cache
def _register_hook() -> None:
    os.register_at_fork(after_in_child=_give_up)


def _give_up() -> None:
    """Closing a descriptor would free its number, which gloo may yet close in the child."""
    with Path(os.devnull).open("rb") as null:
        for descriptor, link in _links.items():
            if _link_of(descriptor) == link:
                os.dup2(null.fileno(), descriptor, inheritable=False)


def _pollers() -> set[int]:
    descriptors = (int(each.name) for each in Path("/proc/self/fd").glob("*"))
    return {each for each in descriptors if _link_of(each) == _POLLER}


def _link_of(descriptor: int) -> str:
    try:
        return str(Path(f"/proc/self/fd/{descriptor}").readlink())
    except OSError:
        return ""
