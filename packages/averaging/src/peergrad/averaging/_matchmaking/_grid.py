"""A grid says who groups with whom when the swarm is larger than a group, as in Moshpit SGD.

At each turn the swarm is cut into lines. The next turn's lines take one peer from each, so on a
full grid of M^d peers, d turns in groups of M give everyone the exact mean. Each peer works the
grid out from its own list of the swarm, so it follows the swarm's size with no agreement.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from peergrad.p2p import PeerId


@dataclass(frozen=True)
class Line:
    """Names the peers that belong in one group at one turn."""

    name: str
    peers: frozenset[PeerId]


class Grid:
    """Holds our line at each turn. The turns repeat."""

    def __init__(
        self, us: PeerId, others: Iterable[PeerId], group_size: int, min_peers: int
    ) -> None:
        order = sorted({us, *others})
        self.size = len(order)
        self._min_peers = min_peers
        self._lines: list[Line] = []
        while not self._lines or max(group_size, 2) ** len(self._lines) < self.size:
            lines = _cut(order, group_size, min_peers)
            index = next(index for index, line in enumerate(lines) if us in line)
            self._lines.append(Line(f"{len(self._lines)}/{index}", frozenset(lines[index])))
            order = [peer for row in itertools.zip_longest(*lines) for peer in row if peer]

    @property
    def has_turns(self) -> bool:
        return len(self._lines) > 1

    def line_at(self, turn: int) -> Line:
        return self._lines[turn % len(self._lines)]

    def first_usable_turn(self, turn: int) -> int:
        """Skips the turns at which we are left over, in a line that is too short."""
        turns = range(turn, turn + len(self._lines))
        return next((t for t in turns if len(self.line_at(t).peers) >= self._min_peers), turn)


def _cut(order: list[PeerId], group_size: int, min_peers: int) -> list[list[PeerId]]:
    count = -(-len(order) // group_size)
    if len(order) // count >= min_peers:
        ends = [len(order) * index // count for index in range(count + 1)]
    else:  # Even lines would all be too short.
        ends = [group_size * index for index in range(count + 1)]
    return [order[start:stop] for start, stop in itertools.pairwise(ends)]
