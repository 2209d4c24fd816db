"""Turns a bare socket into an encrypted channel with a proven and admitted peer.

A handshake that fails, or takes too long, closes its socket and raises. No byte of a stream is read
before it has succeeded.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from peergrad.p2p._base import _multistream
from peergrad.p2p._base._errors import IdentityInUseError
from peergrad.p2p._base._framing import ByteChannel
from peergrad.p2p._base._identity import Identity
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._security import _noise
from peergrad.p2p._security._secure_channel import (
    SecureChannel,
    read_handshake_message,
    send_handshake_message,
)
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import PeerError, deadline

T = TypeVar("T")

INSTANCE_BYTES = 16
IDENTITY_IN_USE = "another live node has the same key; give each peer a key file of its own"


class OwnAddressError(PeerError):
    """The node has dialled itself."""


@dataclass(frozen=True)
class SecuredPeer:
    """Holds the outcome of a Noise handshake."""

    channel: SecureChannel
    peer_id: PeerId
    instance: bytes
    """It tells apart two nodes with one key. Other libp2p implementations send none."""
    transcript: bytes
    outbound: bool
    muxers: tuple[str, ...] = ()
    """The peer has named these in the handshake."""


class Upgrader:
    """Runs one node's handshakes, each within `seconds`, and agrees on one of its `muxers`."""

    def __init__(
        self, identity: Identity, random: Random, *, muxers: Sequence[str], seconds: float
    ) -> None:
        self._muxers = muxers
        self._seconds = seconds
        self._identity = identity
        self._random = random
        self._instance = random.randbytes(INSTANCE_BYTES)

    async def upgrade(
        self,
        socket: Socket,
        admit: Callable[[SecuredPeer], Awaitable[T]],
        *,
        outbound: bool,
        expected: PeerId | None = None,
        muxers: Sequence[str] = (),
    ) -> tuple[SecuredPeer, T]:
        """Runs the handshake, and `admit` within it. If either fails, the socket is closed.

        With `muxers`, it names only those, in place of the node's.
        """
        muxers = muxers or self._muxers
        async with _or_abort(socket, self._seconds):
            handshake = await self._learn_peer(socket, outbound, expected, muxers)
            if outbound:
                send_handshake_message(socket, handshake.write_message())
            assert handshake.remote_id is not None
            channel = SecureChannel(socket, *handshake.ciphers())
            secured = SecuredPeer(
                channel,
                handshake.remote_id,
                handshake.remote_instance,
                handshake.transcript,
                outbound,
                handshake.remote_muxers,
            )
            admitted = await admit(secured)
            # Peers that named their muxers in the handshake save this round trip.
            if not set(muxers).intersection(handshake.remote_muxers):
                await _agree_on(channel, muxers[:1], outbound)
        return secured, admitted

    async def probe(self, socket: Socket, expected: PeerId | None) -> None:
        """Checks who listens there, and hangs up before that peer takes it for a connection."""
        async with _or_abort(socket, self._seconds):
            await self._learn_peer(socket, True, expected, self._muxers)
        socket.abort("the probe is over")

    async def _learn_peer(
        self, socket: Socket, outbound: bool, expected: PeerId | None, muxers: Sequence[str]
    ) -> _noise.Handshake:
        handshake = _noise.Handshake(
            _noise.SUITES[await _agree_on(socket, _noise.SUITES, outbound)],
            self._identity,
            self._random,
            initiator=outbound,
            muxers=muxers,
            instance=self._instance,
        )
        while (found := handshake.remote_id) is None:
            if handshake.our_turn:
                send_handshake_message(socket, handshake.write_message())
            else:
                handshake.read_message(await read_handshake_message(socket))
        if expected not in (None, found):
            raise PeerError(f"the peer there is now {found}; get its current address")
        if handshake.remote_instance == self._instance and found == self._identity.peer_id:
            raise OwnAddressError("that is this node itself")
        if found == self._identity.peer_id:
            raise IdentityInUseError(IDENTITY_IN_USE)
        return handshake


@asynccontextmanager
async def _or_abort(socket: Socket, seconds: float) -> AsyncIterator[None]:
    try:
        async with deadline(seconds, f"no handshake within {seconds:g} s"):
            yield
    except BaseException:
        if not socket.is_finishing:  # A refusal is on its way out.
            socket.abort("the handshake failed")
        raise


async def _agree_on(channel: ByteChannel, protocols: Collection[str], outbound: bool) -> str:
    if outbound:
        return await _multistream.propose(channel, list(protocols))
    return await _multistream.accept(channel, protocols)
