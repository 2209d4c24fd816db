"""Keeps a node's file descriptors out of forked children.

A child that held a socket would keep its connection open and its port taken after the parent has
died. So the child points each such descriptor at the null device. Closing it would free its number,
and the child's copy of a socket object could later close whatever file got that number next.
"""

import contextlib
import os
import socket
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from ipaddress import ip_address
from typing import NamedTuple


class FileIdentity(NamedTuple):
    """Tells a file from a later one that has the same descriptor."""

    device: int
    inode: int


class PrivateDescriptors:
    """Lists the descriptors that a forked child must give up.

    A closed socket needs no removal, since its identity no longer matches.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_hooked = False
        self._identities: dict[int, FileIdentity] = {}
        self._listeners: set[int] = set()

    @contextlib.contextmanager
    def delaying_forks(self) -> Iterator[None]:
        """Lets a descriptor be opened and added, or removed and closed, with no fork in between."""
        with self._lock:
            if not self._is_hooked and hasattr(os, "register_at_fork"):
                self._is_hooked = True
                os.register_at_fork(
                    before=lambda: self._lock.acquire(),
                    after_in_parent=lambda: self._lock.release(),
                    after_in_child=self._give_up,
                )
            yield

    def new_socket(self, family: int, *, is_listener: bool = False) -> socket.socket:
        with self.delaying_forks():
            raw = socket.socket(family, proto=socket.IPPROTO_TCP)
            self.add([raw.fileno()])
            if is_listener:
                self._listeners.add(raw.fileno())
        raw.setblocking(False)
        return raw

    def add(self, descriptors: Iterable[int]) -> None:
        with self.delaying_forks():
            for descriptor in descriptors:
                if identity := identity_of(descriptor):
                    self._identities[descriptor] = identity
                    self._listeners.discard(descriptor)

    def remove(self, descriptors: Iterable[int]) -> None:
        """An event loop's descriptors need this, since all epoll instances have one identity."""
        with self._lock:
            for descriptor in descriptors:
                self._identities.pop(descriptor, None)

    def _give_up(self) -> None:
        ours = {each for each, known in self._identities.items() if identity_of(each) == known}
        listeners = ours & self._listeners
        self._lock, self._identities, self._listeners = threading.RLock(), {}, set()
        if ours:
            ours |= _accepted_by(listeners)
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in ours:
                os.dup2(null, descriptor, inheritable=False)
            os.close(null)


private_descriptors = PrivateDescriptors()


def identity_of(descriptor: int) -> FileIdentity | None:
    """Returns None if it is closed, or if the system gives such a file no inode."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return FileIdentity(status.st_dev, status.st_ino) if status.st_ino else None


def ask_for_descriptors(count: int) -> int:
    """Raises the process's limit toward `count`, and returns it. macOS begins with only 256."""
    if sys.platform == "win32":
        return count
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= count:
        return count
    allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


def open_descriptors() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/dev/fd")]  # noqa: PTH208
    except OSError:
        return []


def _accepted_by(listeners: Iterable[int]) -> set[int]:
    """A loop accepts a connection before it tells us, so only its address shows whose it is."""
    bound = {address for each in listeners if (address := _local_address(each))}
    accepted = set()
    for descriptor in open_descriptors() if bound else ():
        if address := _local_address(descriptor):
            host, port = address
            wildcard = "0.0.0.0" if ip_address(host).version == 4 else "::"
            if address in bound or (wildcard, port) in bound:
                accepted.add(descriptor)
    return accepted


def _local_address(descriptor: int) -> tuple[str, int] | None:
    """Returns the host and port of a bound TCP socket. Call it only in the child."""
    # With a default timeout, the wrapper would make the socket non-blocking, for the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return None
        raw = socket.socket(fileno=descriptor)
        try:
            if raw.type != socket.SOCK_STREAM or raw.family not in (
                socket.AF_INET,
                socket.AF_INET6,
            ):
                return None
            host, port = raw.getsockname()[:2]
            return (host, port) if port else None
        finally:
            raw.detach()
    except OSError:
        return None
    finally:
        socket.setdefaulttimeout(timeout)
