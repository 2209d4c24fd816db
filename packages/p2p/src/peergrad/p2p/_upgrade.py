"""From a bare socket to an encrypted channel with a known peer, ready for yamux."""

from collections.abc import Collection
from random import Random

from peergrad.p2p import _multistream, _noise, _yamux
from peergrad.p2p._framing import ByteChannel
from peergrad.p2p._identity import Identity
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._secure_channel import SecureChannel, read_noise_message, send_noise_message
from peergrad.p2p._socket import Socket
from peergrad.utils import PeerError, deadline

HANDSHAKE_SECONDS = 10.0


async def upgrade(
    socket: Socket,
    identity: Identity,
    random: Random,
    *,
    outbound: bool,
    expected: PeerId | None = None,
) -> tuple[SecureChannel, PeerId]:
    """Runs the handshake. If that fails, the socket is closed."""

    async def agree_on(channel: ByteChannel, protocols: Collection[str]) -> str:
        if outbound:
            return await _multistream.propose(channel, list(protocols))
        return await _multistream.accept(channel, protocols)

    try:
        async with deadline(HANDSHAKE_SECONDS, f"no handshake within {HANDSHAKE_SECONDS:g} s"):
            suite = _noise.SUITES[await agree_on(socket, _noise.SUITES)]
            handshake = _noise.Handshake(
                suite, identity, random, initiator=outbound, muxer=_yamux.PROTOCOL
            )
            while not handshake.done:
                if handshake.our_turn:
                    send_noise_message(socket, handshake.write_message())
                else:
                    handshake.read_message(await read_noise_message(socket))
                    _check_peer(handshake.remote_id, expected, identity.peer_id)
            channel = SecureChannel(socket, *handshake.ciphers())
            # Peers that named their muxers in the handshake save this round trip.
            if _yamux.PROTOCOL not in handshake.remote_muxers:
                await agree_on(channel, [_yamux.PROTOCOL])
    except BaseException:
        socket.abort("the handshake failed")
        raise
    assert handshake.remote_id is not None
    return channel, handshake.remote_id


def _check_peer(found: PeerId | None, expected: PeerId | None, our_id: PeerId) -> None:
    if found == our_id:
        raise PeerError("that is this node itself, or another with the same key")
    if found is not None and expected is not None and found != expected:
        raise PeerError(f"the peer there is now {found}; get its current address")
