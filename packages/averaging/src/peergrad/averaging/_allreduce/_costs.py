"""A call keeps account of its time and its traffic."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from peergrad.averaging._channel._chunk_stream import Traffic
from peergrad.utils import Clock

PHASES = ("prepare", "matchmaking", "exchange", "commit", "apply")


@dataclass
class CostMeter(Traffic):
    """Sums the costs of all the attempts of one call."""

    clock: Clock
    attempts: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started_at = self.clock()
        try:
            yield
        finally:
            self.seconds[phase] += self.clock() - started_at
