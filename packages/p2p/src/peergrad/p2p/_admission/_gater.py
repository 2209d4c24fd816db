"""Deciding, in both directions, whether a handshake becomes a connection.

The dialler shows its credentials first, so a stranger that dials us learns nothing but the reason
for its refusal. No stream exists before both verdicts are in, so this covers every service.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from peergrad.p2p._admission._address_policy import Perimeter
from peergrad.p2p._admission._enforcer import Permit, Permits
from peergrad.p2p._admission._rule import MAX_CREDENTIALS_BYTES
from peergrad.p2p._admission._secret import Secret
from peergrad.p2p._base._errors import (
    AdmissionError,
    IdentityInUseError,
    RefusedError,
    UnreachableError,
)
from peergrad.p2p._base._framing import as_printable, frame, parse_protobuf, read_frame
from peergrad.p2p._security._upgrade import Secured
from peergrad.p2p._wire_pb2 import Entrance

logger = logging.getLogger("peergrad.p2p")

MAX_ENTRANCE_BYTES = MAX_CREDENTIALS_BYTES + 2**10


class Gate:
    """`make_room` raises `IdentityInUseError` or `UnreachableError` if it cannot."""

    def __init__(
        self,
        secret: Secret | None,
        permits: Permits,
        perimeter: Perimeter,
        make_room: Callable[[Secured], Awaitable[None]],
    ) -> None:
        self._secret = secret
        self._permits = permits
        self._perimeter = perimeter
        self._make_room = make_room

    async def admit(self, peer: Secured, *, as_relay: bool = False) -> Permit:
        """A peer that we dial `as_relay` stays as a guest if we do not admit it."""
        permit = self._permits.begin(peer.peer_id)
        judge = partial(self._judge, peer, permit, as_relay)
        if not peer.instance:  # Another libp2p implementation, which can neither show nor be told.
            await judge(Entrance())
            return permit
        ours = Entrance(credentials=permit.shown, extent=self._perimeter.extent)
        if self._secret:
            ours.proof_of_secret = self._secret.prove(peer.transcript, as_dialler=peer.outbound)
        if peer.outbound:
            await _send(peer, ours)
            await judge(await _hear_verdict(peer))
            await _send(peer, Entrance(verdict=Entrance.ADMITTED))
        else:
            await judge(await _receive(peer))
            ours.verdict = Entrance.ADMITTED
            await _send(peer, ours)
            await _hear_verdict(peer)
        return permit

    async def _judge(self, peer: Secured, permit: Permit, as_relay: bool, theirs: Entrance) -> None:
        try:
            try:
                self._check_secret(peer, theirs.proof_of_secret)
                self._perimeter.check_peer(theirs.extent)
                permit.credentials, permit.extent = theirs.credentials, theirs.extent
                await self._permits.check(permit)
            except AdmissionError:
                if not as_relay:
                    raise
                permit.is_guest = True
            await self._make_room(peer)
        except UnreachableError as error:
            await _refuse(peer, Entrance.FULL, error)
            raise
        except AdmissionError as error:
            is_twin = isinstance(error, IdentityInUseError)
            await _refuse(peer, Entrance.IDENTITY_IN_USE if is_twin else Entrance.REFUSED, error)
            raise AdmissionError(f"this node does not admit that peer: {error}") from None

    def _check_secret(self, peer: Secured, proof: bytes) -> None:
        if self._secret is None:
            return
        if not proof:
            raise AdmissionError(
                "the secret is missing; every peer of the swarm needs the same one"
            )
        if not self._secret.is_proved_by(proof, peer.transcript, as_dialler=not peer.outbound):
            raise AdmissionError("the secret is wrong; every peer of the swarm needs the same one")


async def _send(peer: Secured, message: Entrance) -> None:
    await peer.channel.write(frame(message.SerializeToString()))


async def _receive(peer: Secured) -> Entrance:
    return parse_protobuf(Entrance, await read_frame(peer.channel, MAX_ENTRANCE_BYTES))


async def _refuse(peer: Secured, verdict: Entrance.Verdict, error: Exception) -> None:
    logger.info("refusing %s at %s: %s", peer.peer_id, peer.channel.socket.remote_address, error)
    if peer.instance:
        await _send(peer, Entrance(verdict=verdict, reason=as_printable(str(error))))
        peer.channel.finish("the peer was refused")


async def _hear_verdict(peer: Secured) -> Entrance:
    message = await _receive(peer)
    if message.verdict == Entrance.ADMITTED:
        return message
    kinds = {Entrance.FULL: UnreachableError, Entrance.IDENTITY_IN_USE: IdentityInUseError}
    kind = kinds.get(message.verdict, RefusedError)
    raise kind(f"that peer refused this node: {as_printable(message.reason)}")
