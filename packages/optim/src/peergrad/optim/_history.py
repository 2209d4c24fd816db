"""The name of a training state: a hash chain from the initial state through each round."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

from peergrad.optim import _wire_pb2 as wire
from peergrad.utils import ProtocolError

DIGEST_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class History:
    """On like hardware, peers with equal histories hold equal weights and optimizer state."""

    step: int = 0
    samples: int = 0
    digest: bytes

    def extend(self, samples: int, event: bytes) -> "History":
        return replace(self.branch(event), step=self.step + 1, samples=self.samples + samples)

    def branch(self, event: bytes) -> "History":
        digest = hashlib.blake2b(self.digest + event, digest_size=DIGEST_BYTES).digest()
        return replace(self, digest=digest)

    def to_wire(self) -> wire.History:
        return wire.History(step=self.step, samples=self.samples, digest=self.digest)

    @classmethod
    def from_wire(cls, message: wire.History) -> Self:
        return cls.from_tree((message.step, message.samples, message.digest))

    def to_tree(self) -> tuple[int, int, bytes]:
        return self.step, self.samples, self.digest

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case int(step), int(samples), bytes(digest) if (
                len(digest) == DIGEST_BYTES and 0 <= step < 2**63 and 0 <= samples < 2**63
            ):
                return cls(step=step, samples=samples, digest=digest)
        raise ProtocolError("a history is malformed")


def rank(history: History, holders: int) -> tuple[int, int, int]:
    """The greatest wins: the most samples, then the most holders, then the lowest hash."""
    return history.samples, holders, -int.from_bytes(history.digest)
