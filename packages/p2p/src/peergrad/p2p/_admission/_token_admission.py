"""Admits peers by their tokens, and spreads revocations."""

import logging
import os
import threading
from pathlib import Path

from peergrad.p2p._admission._rule import Admission, Applicant
from peergrad.p2p._admission._token import (
    Token,
    as_peer_id,
    decode_token,
    encode_token,
    sign,
    signer_of,
)
from peergrad.p2p._base._errors import AdmissionError, RefusedError
from peergrad.p2p._base._framing import parse_protobuf
from peergrad.p2p._base._identity import Identity
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._wire_pb2 import Signed, TokenCredentials
from peergrad.utils import ProtocolError, UsageError, read_text_file

logger = logging.getLogger("peergrad.p2p")

# Each takes 150 bytes of every handshake.
MAX_REVOCATIONS = 1000
# Timers stand still while a laptop sleeps, and the date does not.
MAX_SECONDS_UNCHECKED = 60.0
_REVOCATION = "peergrad-revocation-1:"


class TokenAdmission(Admission):
    """Shows `token`, and admits the peers that have a valid token from the same organiser.

    `token` is a `Token`, its text, or the `Path` of a file that holds that. A new token in that
    file is taken up within a minute, unless it expires sooner. Revocations travel with each peer's
    token, so one that any peer knows reaches them all.
    """

    def __init__(self, token: Token | str | os.PathLike[str]) -> None:
        self._token = _as_token(token)
        self._file: Path | None = None
        if isinstance(token, os.PathLike):
            self._file = Path(os.path.expanduser(token)).absolute()
        self._last_read = self._token
        self._file_fault: str | None = None
        self._revocations: dict[bytes, Signed] = {}
        self._lock = threading.Lock()

    @property
    def token(self) -> Token:
        return self._token

    def renew(self, token: Token | str | os.PathLike[str]) -> None:
        """Replaces the token. Done before the old one expires, it keeps all connections open."""
        token = _as_token(token)
        if (token.peer_id, token.organiser) != (self._token.peer_id, self._token.organiser):
            raise UsageError("the new token must have the same peer and organiser as the old")
        self._token = token
        self.changed()

    def revoke(self, peer_id: PeerId | str, *, organiser: Identity) -> None:
        """Bans a peer id from the swarm, whatever tokens it has or gets."""
        revocation = sign(organiser, _REVOCATION, bytes(as_peer_id(peer_id)))
        if organiser.peer_id != self._token.organiser:
            raise UsageError(f"only the key of the organiser, {self._token.organiser}, can revoke")
        if not self._add(revocation):
            raise UsageError(
                f"{MAX_REVOCATIONS:,} peers are revoked already; issue tokens from a new key"
            )

    def credentials(self) -> bytes:
        self._follow_file()
        with self._lock:
            revocations = list(self._revocations.values())
        token = encode_token(self._token)
        return TokenCredentials(token=token, revocations=revocations).SerializeToString()

    async def check(self, applicant: Applicant) -> float:
        self._follow_file()
        if not applicant.credentials:
            raise AdmissionError("the token is missing; this swarm needs one from its organiser")
        try:
            shown = parse_protobuf(TokenCredentials, applicant.credentials)
            seconds_left = self._check_token(decode_token(shown.token), applicant)
            for revocation in shown.revocations[:MAX_REVOCATIONS]:
                if revocation.content not in self._revocations:
                    if signer_of(revocation, _REVOCATION) != self._token.organiser:
                        raise ProtocolError("a revocation is not the organiser's")
                    self._add(revocation)
        except ProtocolError as error:
            raise AdmissionError(f"the token is damaged or forged: {error}") from None
        return min(seconds_left, MAX_SECONDS_UNCHECKED)

    def check_own_node(self, applicant: Applicant) -> None:
        try:
            self._check_token(self._token, applicant)
        except AdmissionError as error:
            raise RefusedError(f"no peer would admit this node: {error}") from None

    def _follow_file(self) -> None:
        """Each handshake and each check calls it, so a peer that has been dropped recovers too."""
        if self._file is None or not os.path.isfile(self._file):  # noqa: PTH113
            return  # It may have been a pipe, which would block us now.
        try:
            if (found := _as_token(self._file)) not in (self._last_read, self._token):
                if found.expires_at < self._token.expires_at:
                    raise UsageError("it expires before the one in use")
                self.renew(found)
            self._last_read, self._file_fault = found, None
        except UsageError as error:
            if str(error) != self._file_fault:
                logger.warning("the token in %s is not taken up: %s", self._file, error)
            self._file_fault = str(error)

    def _check_token(self, token: Token, applicant: Applicant) -> float:
        if token.organiser != self._token.organiser:
            raise AdmissionError(f"the token is from another organiser, {token.organiser}")
        if token.peer_id != applicant.peer_id:
            raise AdmissionError(
                f"the token is for another peer, {token.peer_id}; use that peer's key as identity"
            )
        if bytes(token.peer_id) in self._revocations:
            raise AdmissionError("the token was revoked by the organiser")
        if (seconds_left := token.expires_at.timestamp() - applicant.now) <= 0:
            raise AdmissionError(f"the token expired at {token.expires_at:%Y-%m-%d %H:%M:%S} UTC")
        return seconds_left

    def _add(self, revocation: Signed) -> bool:
        with self._lock:
            if revocation.content in self._revocations:
                return True
            if len(self._revocations) == MAX_REVOCATIONS:
                return False
            # The copy leaves out whatever unknown fields it came with.
            self._revocations[revocation.content] = Signed(
                signer=revocation.signer, content=revocation.content, signature=revocation.signature
            )
        self.changed()
        return True


def _as_token(token: Token | str | os.PathLike[str]) -> Token:
    if isinstance(token, os.PathLike):
        text = read_text_file("token file", token)
        try:
            return Token.parse(text)
        except UsageError as error:
            raise UsageError(f"in the token file {token}: {error}") from None
    if isinstance(token, str) and os.path.isfile(token):  # noqa: PTH113
        raise UsageError(f"{token} is a file's name, not a token; give a file as Path(name)")
    return token if isinstance(token, Token) else Token.parse(token)
