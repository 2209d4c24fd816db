"""Making one connection to a peer that may have several addresses."""

import asyncio
import contextlib
import os
import socket as sockets
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import (
    AdmissionError,
    IdentityInUseError,
    RefusedError,
    UnreachableError,
)
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import NetworkError, PeerError, PeergradError

T = TypeVar("T")

# An address gets this head start over the next, as in RFC 8305.
STAGGER_SECONDS = 0.25
# Most listeners speak first, but the specification lets them wait for us.
GREETING_SECONDS = 5.0


class DialError(UnreachableError):
    """Keeps the failures apart, for the caller that wants to retry or to merge them."""

    def __init__(self, message: str, failures: dict[Address, Exception] | None = None) -> None:
        self.failures = failures or {}
        lines = [f"\n  {address}: {explain(error)}" for address, error in self.failures.items()]
        super().__init__(message + "".join(lines))

    def for_users(self) -> PeergradError:
        """The same message, with the type of the failure that says most."""
        for kind in IdentityInUseError, RefusedError, AdmissionError:
            if self.first(kind):
                return kind(str(self))
        return UnreachableError(str(self))

    def first(self, kind: type[Exception]) -> Exception | None:
        return next((error for error in self.failures.values() if isinstance(error, kind)), None)


async def dial_first(
    addresses: Sequence[Address],
    connect: Callable[[Address], Awaitable[Socket]],
    shake_hands: Callable[[Socket, Address], Awaitable[T]],
) -> T:
    """Races the sockets, but shakes hands over one at a time.

    So the peer never sees a second connection that we are about to drop.
    """
    failures: dict[Address, Exception] = {}
    results: list[T] = []
    one_handshake = asyncio.Lock()
    is_decided = False

    async def attempt(address: Address) -> None:
        socket = None
        try:
            socket = await connect(address)
            if len(addresses) > 1:  # One that accepts and stays silent must not hold up the rest.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(socket.wait_for_greeting(), GREETING_SECONDS)
            async with one_handshake:
                results.append(await shake_hands(socket, address))
                cancel_others()
        except AdmissionError as error:
            failures[address] = error
            cancel_others()  # It was the right peer, and its other addresses would say the same.
        except (OSError, NetworkError, PeerError) as error:
            failures[address] = error
        except asyncio.CancelledError:
            if socket is not None:
                socket.abort("the dial was cancelled")
            raise

    def cancel_others() -> None:
        nonlocal is_decided
        is_decided = True
        for task in tasks:
            if task is not asyncio.current_task():
                task.cancel()

    tasks: list[asyncio.Task[None]] = []
    async with asyncio.TaskGroup() as group:
        for address in addresses:
            tasks.append(group.create_task(attempt(address)))
            await asyncio.wait(tasks[-1:], timeout=STAGGER_SECONDS)
            if is_decided:
                break
    if not results:
        raise DialError(f"cannot reach {addresses[0].peer_id or 'the peer'}:", failures)
    return results[0]


def explain(error: Exception) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "connection refused; nothing is listening there"
    if isinstance(error, sockets.gaierror):
        return "the host name was not found"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error)
