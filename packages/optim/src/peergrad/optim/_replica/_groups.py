"""Follows the inner optimizer's parameter groups, to which a run may add, and names the weights."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import torch

from peergrad.optim._replica._combined import drop_last_groups, members_of
from peergrad.optim._replica._schedulers import Schedulers
from peergrad.utils import UsageError

Groups: TypeAlias = list[list[torch.Tensor]]


class ParameterGroups:
    """The first groups are those that the peer was built with. Later ones hold the model's."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        schedulers: Schedulers,
        in_model: Mapping[str, torch.Tensor],
    ) -> None:
        self._optimizer = optimizer
        self._schedulers = schedulers
        self._names: dict[torch.Tensor, str] = {}
        for name, tensor in in_model.items():
            self._names.setdefault(tensor, name)
        self.aliases = {n: self._names[t] for n, t in in_model.items() if self._names[t] != n}
        """It has the first name of a tied weight for each of the others."""
        self.current = self._first = self._in_optimizer()
        self._first_groups_before_last = self._groups_before_last()
        taken = {each for group in self._first for each in group}
        self._spare = {
            name: each
            for each, name in self._names.items()
            if isinstance(each, torch.nn.Parameter) and each not in taken
        }

    @property
    def have_grown(self) -> bool:
        return len(self._optimizer.param_groups) != len(self.current)

    def are(self, groups: Groups) -> bool:
        return list(map(_ids, groups)) == list(map(_ids, self.current))

    def weights(self, groups: Groups) -> dict[str, torch.Tensor]:
        """Returns the parameters of these groups by name, and then the rest of the model."""
        ordered = dict.fromkeys([*(each for group in groups for each in group), *self._names])
        return {self._names.get(each, f"parameter {i}"): each for i, each in enumerate(ordered)}

    def require_valid(self) -> Groups:
        """Returns the optimizer's groups, unless the user has done more than add to them."""
        groups, count = self._in_optimizer(), len(self.current)
        if self._groups_before_last() != self._first_groups_before_last:
            raise UsageError("of several optimizers, only the last can be given more groups")
        if not self.are(groups[:count]):
            raise UsageError(
                "the inner optimizer's parameter groups cannot change once it is in a run; "
                "use add_param_group() for more parameters"
            )
        if not {id(p) for group in groups[count:] for p in group} <= set(
            _ids(self._spare.values())
        ):
            raise UsageError(
                "a group that is added to a run can hold only parameters that `model` had at the "
                "start, since a new peer must have them too; build them first, frozen, and pass "
                "the whole model as `model=`"
            )
        return groups

    def unless_present(self, group: dict[str, Any]) -> dict[str, Any] | None:
        """Returns a group that the user adds, or None if a loaded state has brought it already."""
        if not isinstance(group, dict) or not isinstance(given := group.get("params"), Iterable):
            return group  # torch says what is wrong with it.
        if not isinstance(given, torch.Tensor | set):
            group["params"] = given = list(given)
        listed = [given] if isinstance(given, torch.Tensor) else given
        ids = _ids(each[1] if isinstance(each, tuple) else each for each in listed)
        return None if ids in map(_ids, self.current[len(self._first) :]) else group

    def like(self, names: Sequence[str], sizes: Sequence[int]) -> Groups:
        """Returns the groups of a state with these weights, or the current ones if none fit."""
        first, spare = self._first, dict(self._spare)
        if list(sizes[: len(first)]) != list(map(len, first)):
            return self.current
        later = iter(names[sum(map(len, first)) :])
        try:
            return first + [[spare.pop(n) for n in islice(later, s)] for s in sizes[len(first) :]]
        except KeyError:
            return self.current

    def replace(self, groups: Groups) -> None:
        """Gives the optimizer these groups. New ones have its default settings."""
        optimizer, ours = self._optimizer, self._in_optimizer()
        pairs = enumerate(zip(ours, groups, strict=False))
        kept = next((i for i, (a, b) in pairs if _ids(a) != _ids(b)), min(len(ours), len(groups)))
        for parameter in (each for group in ours[kept:] for each in group):
            optimizer.state.pop(parameter, None)
        drop_last_groups(optimizer, keep=kept)
        has_names = "param_names" in optimizer.param_groups[-1]
        for group in groups[kept:]:
            listed = [(self._names[each], each) for each in group] if has_names else list(group)
            optimizer.add_param_group({"params": listed})
        self._schedulers.cover_groups()
        self.current = groups

    def _groups_before_last(self) -> list[int]:
        return [len(each.param_groups) for each in members_of(self._optimizer)[:-1]]

    def _in_optimizer(self) -> Groups:
        return [list(group["params"]) for group in self._optimizer.param_groups]


def _ids(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(id, tensors))
