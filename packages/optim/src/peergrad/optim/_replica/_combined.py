"""Makes several optimizers look like one, whose parameter groups are all of theirs in order."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary


class CombinedOptimizer(torch.optim.Optimizer):
    """It keeps nothing itself, so each of its members stays usable as it is.

    A group that is added goes to the last member, so that the earlier parameters keep their
    indices. Whatever else a member keeps has that member's position before its key, as in `1.step`.
    """

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self.members = members
        self.defaults = {key: each for member in members for key, each in member.defaults.items()}
        self.state = _CombinedState(members)  # type: ignore[assignment]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.members[-1].add_param_group(param_group)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        for position, (member, span) in enumerate(self._spans()):
            part = dict(member.state_dict())
            whole["param_groups"] += _shifted(part.pop("param_groups"), span.start)
            whole["state"] |= {
                key + span.start if isinstance(key, int) else f"{position}.{key}": each
                for key, each in part.pop("state").items()
            }
            whole |= {f"{position}.{key}": each for key, each in part.items()}
        return whole

    def split(self, whole: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields each member's part of a `state_dict`."""
        groups = iter(whole["param_groups"])
        for position, (member, span) in enumerate(self._spans()):
            moments = {i - span.start: whole["state"][i] for i in span if i in whole["state"]}
            yield _named(whole, position) | {
                "state": moments | _named(whole["state"], position),
                "param_groups": _shifted([next(groups) for _ in member.param_groups], -span.start),
            }

    def _spans(self) -> Iterator[tuple[torch.optim.Optimizer, range]]:
        start = 0
        for member in self.members:
            count = sum(len(group["params"]) for group in member.param_groups)
            yield member, range(start, start := start + count)


def members_of(optimizer: torch.optim.Optimizer) -> Sequence[torch.optim.Optimizer]:
    """Returns the user's own optimizers."""
    return optimizer.members if isinstance(optimizer, CombinedOptimizer) else [optimizer]


def name_of(optimizer: torch.optim.Optimizer) -> str:
    return " and ".join(type(each).__name__ for each in members_of(optimizer))


def drop_last_groups(optimizer: torch.optim.Optimizer, *, keep: int) -> None:
    for _ in optimizer.param_groups[keep:]:
        members_of(optimizer)[-1].param_groups.pop()


class _CombinedState(MutableMapping[Any, Any]):
    """This is a view of the members' `state`. As in those, reading a new parameter's makes it."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self._members = members
        self._owners = WeakIdKeyDictionary()

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    def __iter__(self) -> Iterator[Any]:
        for position, member in enumerate(self._members):
            for key in member.state:
                yield key if isinstance(key, torch.Tensor) else f"{position}.{key}"

    def __contains__(self, key: object) -> bool:
        if isinstance(key, str):
            return key in iter(self)
        return any(key in member.state for member in self._members)

    def __getitem__(self, key: Any) -> Any:
        state, key = self._locate(key)
        return state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        state, key = self._locate(key)
        state[key] = value

    def __delitem__(self, key: Any) -> None:
        state, key = self._locate(key)
        del state[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def clear(self) -> None:
        for member in self._members:
            member.state.clear()

    def _locate(self, key: Any) -> tuple[dict[Any, Any], Any]:
        """Returns the member's `state` that holds or would hold it, and its key there."""
        if isinstance(key, str):
            position, _, name = key.partition(".")
            return self._members[int(position)].state, name
        for member in self._members:
            if key in member.state:
                return member.state, key
        if key not in self._owners:  # Master weights come and go.
            for member in self._members:
                for group in member.param_groups:
                    self._owners.update(dict.fromkeys(group["params"], member))
        return self._owners[key].state, key


def _shifted(groups: Sequence[dict[str, Any]], by: int) -> list[dict[str, Any]]:
    return [group | {"params": [index + by for index in group["params"]]} for group in groups]


def _named(entries: Mapping[Any, Any], position: int) -> dict[str, Any]:
    prefix = f"{position}."
    return {
        key.removeprefix(prefix): each
        for key, each in entries.items()
        if isinstance(key, str) and key.startswith(prefix)
    }
