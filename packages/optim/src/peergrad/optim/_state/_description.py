"""What the peers of a run must have in common, and how to tell a user what differs."""

from dataclasses import dataclass
from typing import Any, Self

from peergrad.optim._state._state import State
from peergrad.optim._state._tree import Layout, digest_of_tree, is_plain, layout_of
from peergrad.utils import MismatchError, ProtocolError


@dataclass(frozen=True)
class Description:
    weights: dict[str, Layout]
    kinds: dict[str, Any]
    groups: list[Any]
    """The indices of the weights in each parameter group."""
    strategy: str

    @classmethod
    def of(cls, state: State, strategy: str) -> Self:
        weights = {name: layout_of(weight) for name, weight in state["weights"].items()}
        groups = [group["params"] for group in state["optimizer"]["param_groups"]]
        return cls(weights, state["kinds"], groups, strategy)

    def to_tree(self) -> Any:
        return [self.weights, self.kinds, self.groups, self.strategy]

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case [dict(weights), dict(kinds), list(groups), str(strategy)] if all(
                isinstance(each, tuple) and tuple(map(type, each)) == (str, tuple)
                for each in weights.values()
            ) and is_plain(tree):
                return cls(weights, kinds, groups, strategy)
        raise ProtocolError("a peer describes its model wrongly")

    def digest(self) -> bytes:
        """Names are left out, since peers may hold the same weights in different containers."""
        return digest_of_tree([list(self.weights.values()), self.kinds, self.groups, self.strategy])

    def require_like(self, other: Self, source: str) -> None:
        """Raises `MismatchError` unless the state of `other`, from `source`, can replace ours."""
        if difference := self._difference(other):
            raise MismatchError(f"this peer differs from {source}: {difference}")

    def _difference(self, other: Self) -> str | None:
        ours, theirs = self.weights, other.weights
        for name, their_name in zip(ours, theirs, strict=False):
            if name != their_name and name in theirs and their_name in ours:
                return f"the optimizer has {name} in the place of {their_name}; use the same order"
            if ours[name] != theirs[their_name]:
                return f"{name} is {_show(ours[name])}, not {_show(theirs[their_name])}"
        for name in self.kinds | other.kinds:
            if self.kinds.get(name) != other.kinds.get(name):
                return f"{name} is {self.kinds.get(name)}, not {other.kinds.get(name)}"
        if len(ours) != len(theirs):
            return (
                f"it has {len(ours)} weights and buffers, not {len(theirs)}; is `model` the same?"
            )
        if self.groups != other.groups:
            return "the optimizer's parameter groups hold other parameters"
        if self.strategy != other.strategy:
            return f"the strategy is {self.strategy}, not {other.strategy}"
        return None


def _show(layout: Layout) -> str:
    return f"{layout[0]} {list(layout[1])}"
