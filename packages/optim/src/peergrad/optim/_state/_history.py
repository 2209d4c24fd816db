"""A history names a training state, by a hash chain from the initial one through each round."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

from peergrad.utils import ProtocolError

DIGEST_BYTES = 16
LINEAGE_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class History:
    """On like hardware, peers with equal histories hold equal weights and optimizer state."""

    step: int = 0
    samples: int = 0
    digest: bytes
    lineage: bytes = b""
    """All that descend from one first round share it. It is empty before that round."""

    def extend(self, samples: int, event: bytes) -> "History":
        extended = replace(self.branch(event), step=self.step + 1, samples=self.samples + samples)
        return extended if self.lineage else extended.with_new_lineage()

    def branch(self, event: bytes) -> "History":
        digest = hashlib.blake2b(self.digest + event, digest_size=DIGEST_BYTES).digest()
        return replace(self, digest=digest)

    def with_new_lineage(self) -> "History":
        return replace(self, lineage=self.digest[:LINEAGE_BYTES] if self.step else b"")

    def to_tree(self) -> tuple[int, int, bytes, bytes]:
        return self.step, self.samples, self.digest, self.lineage

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case int(step), int(samples), bytes(digest), bytes(lineage) if (
                len(digest) == DIGEST_BYTES
                and len(lineage) in (0, LINEAGE_BYTES)
                and 0 <= step < 2**63
                and 0 <= samples < 2**63
            ):
                return cls(step=step, samples=samples, digest=digest, lineage=lineage)
        raise ProtocolError("a history is malformed")
