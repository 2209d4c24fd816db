"""Tokens, the credentials that carry them, and both sides of the `Admittance` exchange."""

import asyncio
from datetime import UTC, datetime
from functools import partial
from random import Random

from peergrad.p2p import (
    AdmissionError,
    Applicant,
    BrokenStreamError,
    Identity,
    Token,
    TokenAdmission,
    UnreachableError,
)
from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._admission._enforcer import AdmissionEnforcer
from peergrad.p2p._admission._gater import ConnectionGater
from peergrad.p2p._admission._secret import Secret
from peergrad.p2p._admission._token import _PREFIX, decode_token, encode_token, sign
from peergrad.p2p._base._framing import frame
from peergrad.p2p._security._upgrade import SecuredPeer
from peergrad.p2p._transport._network import TcpNetwork
from peergrad.p2p._wire_pb2 import Admittance, TokenCredentials
from peergrad.utils import ProtocolError, Runtime, TaskOwner, UsageError
from tools.fuzz._target import Streamed, Whole, run
from tools.fuzz._wire import LIMITS, THEM, US, Wire, sealed, secure_channel

ORGANISER, OUTCAST = Identity(random=Random(5)), Identity(random=Random(6))
OURS, THEIRS = (
    Token.issue(ORGANISER, each.peer_id, expires=datetime(9000, 1, 1, tzinfo=UTC))
    for each in (US, THEM)
)
SECRET, TRANSCRIPT = Secret("a secret that is long enough"), bytes(32)


def their_credentials() -> bytes:
    rule = TokenAdmission(THEIRS)
    rule.revoke(OUTCAST.peer_id, organiser=ORGANISER)
    return rule.credentials()


def their_entrance(*, as_dialler: bool) -> bytes:
    shown = Admittance(
        proof_of_secret=SECRET.prove(TRANSCRIPT, as_dialler=as_dialler),
        credentials=their_credentials(),
    )
    verdict = Admittance(verdict=Admittance.ADMITTED, reason="welcome").SerializeToString()
    if as_dialler:
        return frame(shown.SerializeToString()) + frame(verdict)
    return frame(shown.SerializeToString() + verdict)  # Joining protobuf messages merges them.


def says_the_same(token: Token) -> bool:
    return all(
        getattr(token, name) == getattr(THEIRS, name)
        for name in ("peer_id", "organiser", "expires_at")
    )


def read_grant(grant: bytes) -> Token:
    """Signs any content properly, which the fuzzer alone could never do."""
    return decode_token(sign(ORGANISER, _PREFIX, grant))


def learn_revocations(credentials: bytes) -> set[bytes]:
    rule = TokenAdmission(OURS)
    run(rule.check(Applicant(peer_id=THEM.peer_id, credentials=credentials, now=0)))
    return {each.content for each in TokenCredentials.FromString(rule.credentials()).revocations}


async def admit(pieces: list[bytes], *, outbound: bool) -> bytes:
    wire = Wire()
    enforcer = AdmissionEnforcer(TokenAdmission(OURS), Runtime(), TaskOwner(), LIMITS.admission)
    enforcer.open(US.peer_id)
    address_policy = AddressPolicy(TcpNetwork(), Runtime())
    gater = ConnectionGater(SECRET, enforcer, address_policy, make_room=lambda _: asyncio.sleep(0))
    peer = SecuredPeer(secure_channel(wire), THEM.peer_id, b"instance", TRANSCRIPT, outbound)
    return (await wire.play(gater.admit(peer), sealed(pieces))).credentials


PARSERS = [
    Whole(
        parse=lambda data: Token.parse(data.decode(errors="surrogateescape")),
        check=lambda _, token: says_the_same(token) and Token.parse(str(token)) == token,
        errors=(UsageError,),
        seeds=[str(THEIRS).encode()],
    ),
    Whole(
        parse=read_grant,
        check=lambda _, token: Token.parse(str(token)) == token,
        errors=(ProtocolError,),
        seeds=[encode_token(THEIRS).content],
    ),
    Whole(
        parse=learn_revocations,
        check=lambda _, revoked: revoked <= {bytes(OUTCAST.peer_id)},
        errors=(AdmissionError,),
        seeds=[their_credentials()],
    ),
    *(
        Streamed(
            parse=partial(admit, outbound=outbound),
            errors=(AdmissionError, ProtocolError, BrokenStreamError, UnreachableError),
            seeds=[their_entrance(as_dialler=not outbound)],
        )
        for outbound in (False, True)
    ),
]
