"""Keeps a run's frozen weights on disk for an observer, which has no model to hold them in."""

import logging
from contextlib import suppress

from peergrad.optim._local._updates import Snapshot
from peergrad.optim._recovery._spool import Spool, SpooledTree
from peergrad.optim._state._tree import Layout, layout_of

logger = logging.getLogger("peergrad.optim")


class FrozenCache:
    """It spares each checkpoint but the first their download. Its methods block."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._kept: dict[tuple[Layout, bytes], SpooledTree] = {}
        self._has_warned = False

    def fill(self, snapshot: Snapshot) -> Snapshot:
        """Returns it with new copies of those of its left-out weights that we have."""
        found, keys, kept = {}, _keys_of(snapshot), self._kept
        for index in snapshot.left_out:
            with suppress(KeyError, OSError):
                found[index] = kept[keys[index]].read()
        filled = snapshot.with_weights(found)
        if not filled.altered(found):
            return filled
        self.clear()
        return snapshot

    def keep(self, snapshot: Snapshot) -> None:
        """Keeps the frozen weights of a whole snapshot, and no others."""
        weights, keys = list(snapshot.state["weights"].values()), _keys_of(snapshot)
        wanted = set(keys.values())
        kept = self._kept = {key: each for key, each in self._kept.items() if key in wanted}
        try:
            new = {key: weights[index] for index, key in keys.items() if key not in kept}
            self._kept = kept | {key: self._spool.write(each) for key, each in new.items()}
        except OSError as error:
            if not self._has_warned:
                logger.warning("each checkpoint must download the frozen weights: %s", error)
            self._has_warned = True

    def clear(self) -> None:
        self._kept = {}


def _keys_of(snapshot: Snapshot) -> dict[int, tuple[Layout, bytes]]:
    weights = list(snapshot.state["weights"].values())
    return {index: (layout_of(weights[index]), mark) for index, mark in snapshot.frozen.items()}
