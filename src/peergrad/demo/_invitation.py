"""The word after `--join`: a demo's addresses, and its secret if it has one."""

from dataclasses import dataclass
from typing import Self

from peergrad.p2p import Address
from peergrad.utils import UsageError


@dataclass(frozen=True)
class Invitation:
    addresses: tuple[Address, ...]
    secret: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        secret, _, addresses = text.strip().rpartition("@")
        try:
            return cls(tuple(map(Address.parse, addresses.split(","))), secret or None)
        except UsageError as error:
            raise UsageError(f"--join takes what the other demo printed: {error}") from None

    def __str__(self) -> str:
        addresses = ",".join(map(str, self.addresses))
        return f"{self.secret}@{addresses}" if self.secret else addresses
