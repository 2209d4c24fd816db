"""This module decides when `--chaos` kills a peer, and which."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Chaos:
    """Draws the time and the victim of each kill. It spares half of the peers, and each stage."""

    peers: int
    mean_seconds: float

    @property
    def survivors(self) -> int:
        """So many holders of the state are always spared: a replacement takes seconds to load."""
        return math.ceil(self.peers / 2)

    def victims(self, holders: Mapping[int, int | None]) -> list[int]:
        """`holders` has the stage of each peer that holds the state, or None for all of it."""
        stages = list(holders.values())
        spare = [number for number, stage in holders.items() if stages.count(stage) > 1]
        return spare if len(holders) > self.survivors else []

    def draw_delay(self) -> float:
        return self.mean_seconds * random.uniform(0.5, 1.5)

    def draw_victim(self, holders: Mapping[int, int | None]) -> int:
        return random.choice(self.victims(holders))
