"""Keeps forward passes for their backward passes, which saves sending and running them again."""

from typing import NamedTuple

from peergrad.averaging import EncodedTree
from peergrad.p2p import PeerId
from peergrad.remote._execution._served_module import Graph
from peergrad.utils import Clock

KEEP_SECONDS = 120.0
MAX_PASSES = 4096


class KeptPass(NamedTuple):
    """Holds the inputs, and the graph if the pass ran alone."""

    inputs: EncodedTree
    graph: Graph | None
    kept_at: float

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + (self.graph.nbytes if self.graph else 0)


class KeptPasses:
    """Drops the oldest when it is full. A pass that is gone costs only time."""

    def __init__(self, max_bytes: int, clock: Clock) -> None:
        self._max_bytes, self._clock = max_bytes, clock
        self._passes: dict[tuple[PeerId, bytes], KeptPass] = {}
        self.nbytes = 0

    def add(self, key: tuple[PeerId, bytes], inputs: EncodedTree, graph: Graph | None) -> None:
        self.take(key)
        if (kept := KeptPass(inputs, graph, self._clock())).nbytes > self._max_bytes:
            kept = kept._replace(graph=None)
        if kept.nbytes <= self._max_bytes:
            self._passes[key] = kept
            self.nbytes += kept.nbytes
            self.trim()

    def take(self, key: tuple[PeerId, bytes]) -> KeptPass | None:
        if kept := self._passes.pop(key, None):
            self.nbytes -= kept.nbytes
        return kept

    def trim(self) -> None:
        while self._passes:
            key, oldest = next(iter(self._passes.items()))
            has_room = self.nbytes <= self._max_bytes and len(self._passes) <= MAX_PASSES
            if has_room and self._clock() - oldest.kept_at < KEEP_SECONDS:
                return
            self.take(key)

    def clear(self) -> None:
        self._passes, self.nbytes = {}, 0
