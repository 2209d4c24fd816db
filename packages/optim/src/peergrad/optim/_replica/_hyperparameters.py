"""Agrees on the learning rate and the like, which a user may change at any time, on any peer.

Each peer sends its own with a round, and all take that step with the commonest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from peergrad.optim._state._hyperparameters import (
    MAX_ENCODED_BYTES,
    Overruled,
    Values,
    decode,
    encode,
    shared_settings,
)
from peergrad.optim._state._portable import from_portable, to_portable
from peergrad.utils import UsageError, map_leaves


class Hyperparameters:
    """This reads and writes the settings in the inner optimizer's `param_groups`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._seen = self.values()

    def propose(self) -> bytes:
        """Returns ours for a round. The vote then decides on the user's changes so far."""
        self._seen = self.values()
        encoded = encode(self._seen)
        if len(encoded) > MAX_ENCODED_BYTES:
            raise UsageError(
                f"the settings of {len(self._optimizer.param_groups):,} parameter groups are too "
                "many to send with each round; merge the groups that have equal settings"
            )
        return encoded

    def forget_changes(self) -> None:
        self._seen = self.values()

    @contextmanager
    def agreed_on(self, encoded: bytes | None) -> Iterator[Overruled]:
        """Uses these for one step, and then puts back the user's changes since we last proposed."""
        ours, agreed = self.values(), decode(encoded)
        others = differences(ours, agreed)
        changes = {at: ours[at] for at in others if not _same(ours[at], self._seen.get(at))}
        self.assign(agreed)
        yield {at[1]: pair for at, pair in others.items() if at not in changes}
        self._seen = self.values()
        self.assign(changes)

    @contextmanager
    def lr_times(self, factor: float) -> Iterator[None]:
        rates = {}
        if factor != 1:
            rates = {at: lr for at, lr in self.values().items() if at[1] == "lr" and lr is not None}
        self.assign({at: lr * factor for at, lr in rates.items()})
        try:
            yield
        finally:
            self.assign(rates)

    def values(self) -> Values:
        return {
            (index, key): map_leaves(to_portable(value), _as_number)
            for index, group in enumerate(self._optimizer.param_groups)
            for key, value in shared_settings(group).items()
        }

    def assign(self, values: Values) -> None:
        for (index, key), (_, value) in differences(values and self.values(), values).items():
            group = self._optimizer.param_groups[index]
            if isinstance(group[key], torch.Tensor):
                group[key].fill_(value)
            else:
                group[key] = from_portable(value, group[key])


def differences(ours: Values, theirs: Values) -> dict[tuple[int, str], tuple[Any, Any]]:
    pairs = {at: (ours[at], theirs[at]) for at in ours if at in theirs}
    return {at: pair for at, pair in pairs.items() if not _same(*pair)}


def _as_number(leaf: Any) -> Any:
    """A learning rate may be a tensor. A larger one is some optimizer's state, not a setting."""
    if isinstance(leaf, torch.Tensor):
        return leaf.item() if leaf.numel() == 1 else None
    return leaf


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) or repr(one) == repr(other)  # NaN equals only its text.
