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
    """All that descend from one first step share it. It is empty before that step."""
    empty_rounds: int = 0
    """So many rounds had no samples. They changed only the ledger, and were no steps."""
    stage: int = 0
    """It rises when the run finishes, and again if it is then taken further."""

    @property
    def rounds(self) -> int:
        """The protocol counts in these, where users count in steps."""
        return self.step + self.empty_rounds

    @property
    def is_final(self) -> bool:
        return self.stage % 2 == 1

    @property
    def progress(self) -> tuple[int, int, int]:
        """Of two histories, the one for which this is greater wins."""
        return self.stage, self.samples, self.empty_rounds

    def extend(self, samples: int, event: bytes) -> "History":
        extended = replace(self.branch(event), step=self.step + 1, samples=self.samples + samples)
        return extended if self.lineage else extended.with_new_lineage()

    def extend_by_empty_round(self, event: bytes) -> "History":
        return replace(self.branch(event), empty_rounds=self.empty_rounds + 1)

    def with_end(self, is_final: bool) -> "History":
        return replace(self, stage=self.stage + (is_final != self.is_final))

    def branch(self, event: bytes) -> "History":
        digest = hashlib.blake2b(self.digest + event, digest_size=DIGEST_BYTES).digest()
        return replace(self, digest=digest)

    def with_new_lineage(self) -> "History":
        return replace(self, lineage=self.digest[:LINEAGE_BYTES] if self.step else b"")

    def to_tree(self) -> tuple[int, int, bytes, bytes, int, int]:
        return self.step, self.samples, self.digest, self.lineage, self.empty_rounds, self.stage

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case int(step), int(samples), bytes(digest), bytes(lineage), int(empty), int(stage) if (
                len(digest) == DIGEST_BYTES
                and len(lineage) in (0, LINEAGE_BYTES)
                and all(0 <= each < 2**63 for each in (step, samples, empty, stage))
            ):
                history = cls(step=step, samples=samples, digest=digest, lineage=lineage)
                return replace(history, empty_rounds=empty, stage=stage)
        raise ProtocolError("a history is malformed")
