"""Refuses a step under DDP's `join()`.

A rank that runs out of data there stands in for DDP's own collectives, but not for ours.
"""

import gc
import weakref
from typing import Any

from torch.distributed.algorithms.join import Join, Joinable

from peergrad.utils import UsageError


class JoinGuard:
    """It covers every DDP wrapper that exists at the first step, since we may not be given ours."""

    def __init__(self) -> None:
        self._accepted: weakref.WeakKeyDictionary[Joinable, object] | None = None
        """Each `Join` gives its wrappers a new configuration, and leaves it there when it ends."""

    def check(self) -> None:
        if self._accepted is None:
            self._accepted = weakref.WeakKeyDictionary(dict.fromkeys(_instances_of(Joinable)))
        for joinable, accepted in list(self._accepted.items()):
            config = vars(joinable).get("_join_config")
            if config is not accepted and _lets_ranks_stop(config) and _is_in_join(joinable):
                raise UsageError(
                    "step() cannot be called under DDP's join(), since a rank that runs out of "
                    "data would stop calling it; give all ranks the same number of batches, or "
                    "pass throw_on_early_termination=True to join()"
                )
            self._accepted[joinable] = config


def _lets_ranks_stop(config: Any) -> bool:
    return config is not None and config.enable and not config.throw_on_early_termination


def _is_in_join(joinable: Joinable) -> bool:
    return any(joinable in vars(each).get("_joinables", ()) for each in _instances_of(Join))


def _instances_of(kind: type) -> list[Any]:
    """The collector finds them, since each instance refers to its class."""
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
