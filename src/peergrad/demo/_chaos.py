"""This module decides when `--chaos` kills a peer, and which."""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Chaos:
    """Draws the time and the victim of each kill, and spares half of the peers."""

    peers: int
    mean_seconds: float

    @property
    def survivors(self) -> int:
        """So many holders of the state are always spared: a replacement takes seconds to load."""
        return math.ceil(self.peers / 2)

    def can_spare_one_of(self, holders: Collection[int]) -> bool:
        return len(holders) > self.survivors

    def draw_delay(self) -> float:
        return self.mean_seconds * random.uniform(0.5, 1.5)

    def draw_victim(self, holders: Collection[int]) -> int:
        return random.choice(list(holders))
