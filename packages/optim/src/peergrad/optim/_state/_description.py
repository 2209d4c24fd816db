"""Says what the peers of a run must have in common, and tells a user what differs."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from peergrad.optim._state._state import State
from peergrad.optim._state._tree import Layout, digest_of_tree, is_plain, layout_of
from peergrad.utils import MismatchError, ProtocolError

# Messages name the keys of a state's `kinds` with these words.
_KIND_NAMES = {
    "optimizer": "the optimizer",
    "scheduler": "the scheduler",
    "group_sizes": "the size of each parameter group",
    "groups_of_optimizers": "the number of groups in each optimizer before the last",
    "master_dtype": "the dtype of the master weights (offload=True)",
    "shared_state": "shared_state",
}


class RunIdentity(NamedTuple):
    """This names the strategy of a run, with all that is set for it, as plain data."""

    name: str
    version: int
    config: dict[str, Any]
    codecs: list[str]
    """Each parameter's codecs are here, with their names, versions and configs."""
    text: str
    """It shows the same in messages, and is never compared."""

    def digest(self) -> bytes:
        """The codecs are left out, since there are more once a parameter group has been added."""
        return digest_of_tree([self.name, self.version, self.config])

    def difference(self, other: Self) -> str | None:
        pairs = zip(self.codecs, other.codecs, strict=False)
        odd_codecs = next((pair for pair in pairs if pair[0] != pair[1]), None)
        if self.digest() == other.digest() and odd_codecs is None:
            return None
        if self.name == other.name and self.version != other.version:
            return (
                f"the strategy {self.name} is at version {self.version}, not {other.version}; "
                "upgrade the peers that have the lower"
            )
        if self.text != other.text:
            return f"the strategy is {self.text}, not {other.text}"
        if odd_codecs is not None:
            ours, theirs = odd_codecs
            return f"the strategy, {self.text}, gives a tensor the codec {ours}, not {theirs}"
        return (
            f"the strategy is {self.name} with {self.config}, not {other.name} with {other.config}"
        )


@dataclass(frozen=True, kw_only=True)
class Description:
    """A description has all that must match before two peers can train together."""

    weights: dict[str, Layout]
    buffers: list[str]
    """These of the weights may have any shape, since modules resize them. A state names none."""
    extra_states: int
    kinds: dict[str, Any]
    groups: list[list[Any]]
    """It has the indices of the weights in each parameter group."""
    run: RunIdentity

    @classmethod
    def of(cls, state: State, run: RunIdentity) -> Self:
        return cls(
            weights={name: layout_of(weight) for name, weight in state["weights"].items()},
            buffers=[],
            extra_states=len(state["extra"]),
            kinds=state["kinds"],
            groups=[group["params"] for group in state["optimizer"]["param_groups"]],
            run=run,
        )

    def to_tree(self) -> Any:
        return [self.weights, self.extra_states, self.kinds, self.groups, list(self.run)]

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case [
                dict(weights),
                int(extra_states),
                dict(kinds),
                list(groups),
                [str(name), int(version), dict(config), list(codecs), str(text)],
            ] if (
                is_plain(tree)
                and all(map(_is_layout, weights.values()))
                and all(isinstance(each, list) for each in groups)
            ):
                return cls(
                    weights=weights,
                    buffers=[],
                    extra_states=extra_states,
                    kinds=kinds,
                    groups=groups,
                    run=RunIdentity(name, version, config, codecs, text),
                )
        raise ProtocolError("a peer describes its model wrongly")

    def digest(self) -> bytes:
        """Covers what stays the same for a whole run, and so not the groups or their order.

        Names are left out too, since peers may hold the same weights in different containers.
        """
        buffers = set(self.buffers)
        layouts = sorted(each for name, each in self.weights.items() if name not in buffers)
        kinds = {key: each for key, each in self.kinds.items() if key != "group_sizes"}
        return digest_of_tree([layouts, len(buffers), self.extra_states, kinds, self.run.digest()])

    def require_like(self, other: Self, source: str) -> None:
        """Raises `MismatchError` unless the state of `other`, from `source`, can replace ours."""
        if difference := self._difference(other):
            raise MismatchError(f"this peer differs from {source}: {difference}")

    def _difference(self, other: Self) -> str | None:
        ours, theirs, buffers = self.weights, other.weights, set(self.buffers)
        if len(self.groups) != len(other.groups):
            return f"the optimizer has {len(self.groups)} parameter groups, not {len(other.groups)}"
        for name, their_name in zip(ours, theirs, strict=False):
            if name != their_name and name in theirs and their_name in ours:
                return f"the optimizer has {name} in the place of {their_name}; use the same order"
            if ours[name] != theirs[their_name] and name not in buffers:
                return f"{name} is {_show(ours[name])}, not {_show(theirs[their_name])}"
        for key in self.kinds | other.kinds:
            if (our_kind := self.kinds.get(key)) != (their_kind := other.kinds.get(key)):
                return f"{_KIND_NAMES.get(key, key)} is {our_kind}, not {their_kind}"
        if len(ours) != len(theirs):
            return (
                f"it has {len(ours)} weights and buffers, not {len(theirs)}; is `model` the same?"
            )
        if self.extra_states != other.extra_states:
            return f"it has {self.extra_states} modules with extra state, not {other.extra_states}"
        if self.groups != other.groups:
            return "the optimizer's parameter groups hold other parameters"
        return self.run.difference(other.run)


def _is_layout(tree: object) -> bool:
    return isinstance(tree, tuple) and tuple(map(type, tree)) == (str, tuple)


def _show(layout: Layout) -> str:
    return f"{layout[0]} {list(layout[1])}"
