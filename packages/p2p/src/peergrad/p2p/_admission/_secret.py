"""Proves that we know the swarm's secret, without giving it away."""

import hmac
import os
from importlib.util import find_spec
from pathlib import Path

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from peergrad.utils import MIN_SECRET_BYTES, UsageError, looks_like_path, read_text_file


class Secret:
    """A proof holds for one handshake in one direction, so it cannot be replayed or reflected."""

    def __init__(self, secret: object) -> None:
        data = _as_bytes(secret)
        if len(data) < MIN_SECRET_BYTES:
            raise UsageError(
                f"the secret is {'too short' if data else 'empty'}: one of under "
                f"{MIN_SECRET_BYTES} bytes can be guessed; make one with `{how_to_make_one()}`"
            )
        # Whoever we dial sees a proof, and could try guesses against it. This makes each costly.
        self._key = Scrypt(salt=b"peergrad secret 1", length=32, n=2**14, r=8, p=1).derive(data)

    def prove(self, transcript: bytes, *, as_dialler: bool) -> bytes:
        return hmac.digest(self._key, bytes([as_dialler]) + transcript, "sha256")

    def is_proved_by(self, proof: bytes, transcript: bytes, *, as_dialler: bool) -> bool:
        return hmac.compare_digest(proof, self.prove(transcript, as_dialler=as_dialler))


def how_to_make_one() -> str:
    """Returns a line for the shell. The `peergrad` command comes only with the meta-package."""
    if find_spec("peergrad.cli"):
        return "peergrad secret new swarm.secret"
    return (
        'python3 -c "import os, secrets; os.umask(0o77); '
        "print(secrets.token_hex(), file=open('swarm.secret', 'x'))\""
    )


def _read(path: Path) -> bytes:
    """A passphrase may look just like a path, so a long one is quoted only if its folder exists."""
    whole = Path(os.path.expanduser(path))
    is_known = os.path.lexists(whole.parent if whole.parent.name else whole)
    if not is_known and len(os.fsencode(path)) >= MIN_SECRET_BYTES:
        raise UsageError(
            "cannot read the secret file: there is none of that name, which is hidden in case it "
            "is the secret itself"
        )
    return read_text_file("secret file", path).encode()


def _as_bytes(secret: object) -> bytes:
    if isinstance(secret, os.PathLike):
        return _read(Path(secret))
    if isinstance(secret, str):
        secret = secret.strip().removeprefix("\ufeff").encode(errors="surrogatepass")
    if not isinstance(secret, bytes):
        raise UsageError(f"secret must be a str, bytes or a Path, not {type(secret).__name__}")
    # Whether or not its reader kept the file's last line end, it is the same secret.
    secret = secret.strip()
    text = secret.decode(errors="surrogateescape")
    if text.isprintable() and looks_like_path(text):
        raise UsageError(
            "the secret looks like a file's name, which is easy to guess; to use what the file "
            "holds, pass secret=Path(name) or --secret-file"
        )
    return secret
