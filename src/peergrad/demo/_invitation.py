"""This module decides whom a demo admits, and makes the line that other demos join by."""

import os
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from peergrad.p2p import Address, NodeOptions
from peergrad.utils import UsageError, read_text_file

SECRET_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class DemoAccess:
    """Says whom a demo admits. With neither a secret nor `is_open`, it stays on loopback."""

    secret: str | None = field(default=None, repr=False)
    is_open: bool = False
    _command: str = field(default="peergrad demo", repr=False)

    @classmethod
    def from_options(cls, options: NodeOptions) -> Self:
        """A secret of the user's own may guard other swarms too, so it is never printed."""
        secret = options.get("secret")
        if options.get("admission") == "open":
            return cls(is_open=True, _command="peergrad demo --open")
        if isinstance(secret, os.PathLike):
            name = shlex.quote(Path(secret).name)
            text = read_text_file("secret file", secret)
            return cls(secret=text, _command=f"peergrad demo --secret-file {name}")
        if secret:
            return cls(secret=str(secret), _command="PEERGRAD_SECRET=YOUR_SECRET peergrad demo")
        return cls()

    def beyond_loopback(self) -> "DemoAccess":
        """The secret goes in the environment, since every user can read a command's arguments."""
        if self.secret or self.is_open:
            return self
        secret = secrets.token_hex(SECRET_BYTES)
        return DemoAccess(secret=secret, _command=f"PEERGRAD_SECRET={secret} peergrad demo")

    def options(self) -> NodeOptions:
        return NodeOptions(secret=self.secret, admission="open" if self.is_open else None)

    def invitation(self, addresses: Sequence[Address]) -> str:
        return f"{self._command} --join {','.join(map(str, addresses))}"


def parse_join(text: str) -> tuple[Address, ...]:
    if "@" in text:
        raise UsageError("--join takes only addresses; give the secret as $PEERGRAD_SECRET")
    try:
        return tuple(map(Address.parse, text.split(",")))
    except UsageError as error:
        raise UsageError(f"--join takes what the other demo printed: {error}") from None
