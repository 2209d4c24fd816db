"""Defines a token: an organiser's signed word that a peer may take part until some date."""

import base64
import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from peergrad.p2p._base._framing import parse_protobuf
from peergrad.p2p._base._identity import Identity, verify_signature
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._wire_pb2 import Grant, Signed
from peergrad.utils import ProtocolError, UsageError

_NAME = "peergrad-token-"
# It starts the text, and what is signed, so that no other signature can pass for a token's.
_PREFIX = f"{_NAME}1:"
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, kw_only=True)
class Token:
    """`issue` and `parse` make one. `str(token)` is one line, for sending and for keeping.

    It is no secret: it is of use only with the key of the peer that it names.
    """

    peer_id: PeerId
    organiser: PeerId
    expires_at: datetime
    _encoded: bytes = field(repr=False)

    @classmethod
    def issue(
        cls, organiser: Identity, peer_id: PeerId | str, *, expires: datetime | timedelta
    ) -> "Token":
        """`expires` is a date, in local time unless it has a zone, or a time from now."""
        if not isinstance(expires, datetime | timedelta):
            raise UsageError(f"expires must be a datetime or a timedelta, not {expires!r:.80}")
        try:
            date = datetime.now(UTC) + expires if isinstance(expires, timedelta) else expires
            seconds = math.ceil(date.timestamp())
            _date_of(seconds)
        except (OverflowError, ValueError):
            raise UsageError(
                f"expires must lie between the years 1 and 10000, unlike {expires}"
            ) from None
        grant = Grant(peer_id=bytes(as_peer_id(peer_id)), expires_at=seconds)
        return decode_token(sign(organiser, _PREFIX, grant.SerializeToString()))

    @classmethod
    def parse(cls, text: str) -> "Token":
        """Reads `str(token)`, also when quoted or wrapped, and checks its signature."""
        if not isinstance(text, str):
            raise UsageError(f"a token is a Token or its text, not {type(text).__name__}")
        bare = "".join(text.split()).strip("\ufeff\"'")
        if not bare.startswith(_NAME):
            raise UsageError(f"that is not a token, which starts with {_PREFIX!r}")
        if not bare.startswith(_PREFIX):
            raise UsageError("the token has a later format than this version knows; upgrade")
        try:
            digits = re.sub("[^A-Za-z0-9_-]", "", bare.removeprefix(_PREFIX))
            data = base64.urlsafe_b64decode(digits + "==")
            return decode_token(parse_protobuf(Signed, data))
        except (ValueError, ProtocolError):
            raise UsageError("the token is damaged; check that it was copied whole") from None

    def __str__(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(self._encoded).decode().rstrip("=")


def decode_token(signed: Signed) -> Token:
    """Checks the signature, and raises `ProtocolError` unless that is a token."""
    organiser, grant = signer_of(signed, _PREFIX), parse_protobuf(Grant, signed.content)
    try:
        return Token(
            peer_id=PeerId(grant.peer_id),
            organiser=organiser,
            expires_at=_date_of(grant.expires_at),
            _encoded=signed.SerializeToString(),
        )
    except (UsageError, OverflowError):
        raise ProtocolError("a token has an impossible peer id or date") from None


def encode_token(token: Token) -> Signed:
    return Signed.FromString(token._encoded)  # noqa: SLF001


def sign(organiser: Identity, purpose: str, content: bytes) -> Signed:
    if not isinstance(organiser, Identity):
        raise UsageError(
            f"organiser must be the organiser's key, as from Identity.from_file(path), "
            f"not {type(organiser).__name__}"
        )
    signature = organiser.sign(purpose.encode() + content)
    return Signed(signer=bytes(organiser.peer_id), content=content, signature=signature)


def signer_of(signed: Signed, purpose: str) -> PeerId:
    try:
        signer = PeerId(signed.signer)
    except UsageError:
        raise ProtocolError("the signer's id is malformed") from None
    if not verify_signature(signer, purpose.encode() + signed.content, signed.signature):
        raise ProtocolError("the signature does not match")
    return signer


def as_peer_id(peer_id: PeerId | str) -> PeerId:
    return peer_id if isinstance(peer_id, PeerId) else PeerId.parse(peer_id)


def _date_of(seconds: int) -> datetime:
    return _EPOCH + timedelta(seconds=seconds)
