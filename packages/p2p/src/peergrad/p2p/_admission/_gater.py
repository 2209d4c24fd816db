"""Decides, in both directions, whether a handshake becomes a connection.

The dialler shows its credentials first, so a stranger that dials us learns nothing but the reason
for its refusal. No stream exists before both verdicts are in, so this covers every service.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._admission._enforcer import AdmissionEnforcer, AdmissionState
from peergrad.p2p._admission._rule import MAX_CREDENTIALS_BYTES
from peergrad.p2p._admission._secret import Secret
from peergrad.p2p._base._errors import (
    AdmissionError,
    IdentityInUseError,
    RefusedError,
    UnreachableError,
)
from peergrad.p2p._base._framing import as_printable, frame, parse_protobuf, read_frame
from peergrad.p2p._security._upgrade import SecuredPeer
from peergrad.p2p._wire_pb2 import Admittance

logger = logging.getLogger("peergrad.p2p")

MAX_ADMITTANCE_BYTES = MAX_CREDENTIALS_BYTES + 2**10


class ConnectionGater:
    """Exchanges credentials and verdicts with a peer whose id the handshake has proved.

    If there is no room for the peer, `make_room` raises `IdentityInUseError` or `UnreachableError`.
    """

    def __init__(
        self,
        secret: Secret | None,
        enforcer: AdmissionEnforcer,
        address_policy: AddressPolicy,
        make_room: Callable[[SecuredPeer], Awaitable[None]],
    ) -> None:
        self._secret = secret
        self._enforcer = enforcer
        self._address_policy = address_policy
        self._make_room = make_room

    async def admit(self, peer: SecuredPeer, *, as_relay: bool = False) -> AdmissionState:
        """A peer that we dial `as_relay` stays for relaying only if we do not admit it."""
        state = self._enforcer.begin(peer.peer_id)
        judge = partial(self._judge, peer, state, as_relay)
        if not peer.instance:  # Another libp2p implementation can neither show nor be told.
            await judge(Admittance())
            return state
        ours = Admittance(credentials=state.shown, extent=self._address_policy.extent)
        if self._secret:
            ours.proof_of_secret = self._secret.prove(peer.transcript, as_dialler=peer.outbound)
        if peer.outbound:
            await _send(peer, ours)
            await judge(await _hear_verdict(peer))
            await _send(peer, Admittance(verdict=Admittance.ADMITTED))
        else:
            await judge(await _receive(peer))
            ours.verdict = Admittance.ADMITTED
            await _send(peer, ours)
            await _hear_verdict(peer)
        return state

    async def _judge(
        self, peer: SecuredPeer, state: AdmissionState, as_relay: bool, theirs: Admittance
    ) -> None:
        try:
            try:
                self._check_secret(peer, theirs.proof_of_secret)
                self._address_policy.check_peer(theirs.extent)
                state.credentials, state.extent = theirs.credentials, theirs.extent
                await self._enforcer.check(state)
            except AdmissionError:
                if not as_relay:
                    raise
                state.is_relay_only = True
            await self._make_room(peer)
        except UnreachableError as error:
            await _refuse(peer, Admittance.FULL, error)
            raise
        except AdmissionError as error:
            is_key_in_use = isinstance(error, IdentityInUseError)
            verdict = Admittance.IDENTITY_IN_USE if is_key_in_use else Admittance.REFUSED
            await _refuse(peer, verdict, error)
            raise AdmissionError(f"this node does not admit that peer: {error}") from None

    def _check_secret(self, peer: SecuredPeer, proof: bytes) -> None:
        if self._secret is None:
            return
        if not proof:
            raise AdmissionError(
                "the secret is missing; every peer of the swarm needs the same one"
            )
        if not self._secret.is_proved_by(proof, peer.transcript, as_dialler=not peer.outbound):
            raise AdmissionError("the secret is wrong; every peer of the swarm needs the same one")


async def _send(peer: SecuredPeer, message: Admittance) -> None:
    await peer.channel.write(frame(message.SerializeToString()))


async def _receive(peer: SecuredPeer) -> Admittance:
    return parse_protobuf(Admittance, await read_frame(peer.channel, MAX_ADMITTANCE_BYTES))


async def _refuse(peer: SecuredPeer, verdict: Admittance.Verdict, error: Exception) -> None:
    logger.info("refusing %s at %s: %s", peer.peer_id, peer.channel.socket.remote_address, error)
    if peer.instance:
        await _send(peer, Admittance(verdict=verdict, reason=as_printable(str(error))))
        peer.channel.finish("the peer was refused")


async def _hear_verdict(peer: SecuredPeer) -> Admittance:
    message = await _receive(peer)
    if message.verdict == Admittance.ADMITTED:
        return message
    kinds = {Admittance.FULL: UnreachableError, Admittance.IDENTITY_IN_USE: IdentityInUseError}
    kind = kinds.get(message.verdict, RefusedError)
    raise kind(f"that peer refused this node: {as_printable(message.reason)}")
