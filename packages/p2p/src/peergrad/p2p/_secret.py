"""Proving that we know the swarm's secret, without giving it away."""

import hmac
import logging
import os

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from peergrad.utils import UsageError, read_text_file

logger = logging.getLogger("peergrad.p2p")


class Secret:
    """A proof holds for one handshake in one direction, so it cannot be replayed or reflected."""

    def __init__(self, secret: object) -> None:
        if isinstance(secret, os.PathLike):
            secret = read_text_file("secret file", secret)
        elif isinstance(secret, str) and os.path.isfile(secret):  # noqa: PTH113
            logger.warning("the secret is a file's name; to use what the file holds, pass a Path")
        if isinstance(secret, str):
            secret = secret.strip().removeprefix("\ufeff").encode(errors="surrogatepass")
        if not isinstance(secret, bytes):
            raise UsageError(f"secret must be a str, bytes or a Path, not {type(secret).__name__}")
        # Whether or not its reader kept the file's last line end, it is the same secret.
        if not (secret := secret.strip()):
            raise UsageError("the secret is empty; for a swarm with no secret, leave it out")
        # Whoever we dial sees a proof, and could try guesses against it. This makes each costly.
        self._key = Scrypt(salt=b"peergrad secret 1", length=32, n=2**14, r=8, p=1).derive(secret)

    def prove(self, transcript: bytes, *, as_dialler: bool) -> bytes:
        return hmac.digest(self._key, bytes([as_dialler]) + transcript, "sha256")

    def is_proved_by(self, proof: bytes, transcript: bytes, *, as_dialler: bool) -> bool:
        return hmac.compare_digest(proof, self.prove(transcript, as_dialler=as_dialler))
