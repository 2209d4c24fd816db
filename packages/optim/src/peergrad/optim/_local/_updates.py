"""What passes between the training thread and the swarm. Its tensors are whole, on the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import torch

from peergrad.averaging import RoundResult
from peergrad.optim._state._history import History
from peergrad.optim._state._state import State, is_state
from peergrad.optim._strategy._payload import Cargo
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError

T = TypeVar("T")

MAX_SAMPLES_A_PEER = 2**48


@dataclass(frozen=True, eq=False, kw_only=True)
class Contribution:
    """What this peer brings to a round, which leaves its results in these same tensors."""

    samples: int
    trainable: bytes
    cargo: Cargo
    buffers: list[torch.Tensor]
    changed_buffers: list[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class Round:
    """All that it takes to go from one step to the next. Nothing writes to its tensors."""

    parent: History
    result: RoundResult
    trainable: bytes
    means: list[torch.Tensor]
    """As each `Slot` keeps its own."""
    buffers: dict[int, torch.Tensor]
    is_replayed: bool = False
    """Whether it came from a donor, and not from a round of our own."""

    @classmethod
    def of(
        cls, parent: History, contribution: Contribution, result: RoundResult, us: PeerId
    ) -> Self:
        contributors = {peer: weight for peer, weight in result.weights.items() if weight}
        return cls(
            parent=parent,
            result=replace(result, weights=contributors, payloads={}),
            trainable=contribution.trainable,
            means=contribution.cargo.conclude(result, was_counted=us in contributors),
            buffers={index: contribution.buffers[index] for index in result.changed},
        )

    @cached_property
    def history(self) -> History:
        return self.parent.extend(self.samples, self.result.id.encode())

    @property
    def samples(self) -> int:
        return sum(min(int(each), MAX_SAMPLES_A_PEER) for each in self.result.weights.values())

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in [*self.means, *self.buffers.values()])

    def to_tree(self) -> Any:
        """The same on every peer."""
        result = self.result
        by_peer = [_to_tree(each) for each in (result.weights, result.metadata, result.excluded)]
        return [self.parent.to_tree(), result.id, by_peer, self.trainable, self.means, self.buffers]

    @classmethod
    def from_tree(cls, tree: object, *, is_replayed: bool = True) -> Self:
        match tree:
            case [
                parent,
                str(round_id),
                [dict(weights), dict(metadata), dict(excluded)],
                bytes(trainable),
                list(means),
                dict(buffers),
            ] if (
                all(isinstance(each, torch.Tensor) for each in [*means, *buffers.values()])
                and weights
                and all(type(index) is int for index in buffers)
                and all(type(each) is float and 0 < each < torch.inf for each in weights.values())
            ):
                result = RoundResult(
                    id=round_id,
                    weights=_from_tree(weights),
                    metadata=_from_tree(metadata),
                    excluded=_from_tree(excluded),
                    clipped={},
                    changed=tuple(buffers),
                    attempts=0,
                    bytes_sent=0,
                    bytes_received=0,
                    seconds={},
                )
                return cls(
                    parent=History.from_tree(parent),
                    result=result,
                    trainable=trainable,
                    means=means,
                    buffers=buffers,
                    is_replayed=is_replayed,
                )
        raise ProtocolError("a replayed round is malformed")


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The whole shared state of one step."""

    history: History
    state: State
    trainable: bytes | None = None
    """A checkpoint does not say."""
    is_replayed: ClassVar[bool] = True

    def to_tree(self) -> Any:
        return [self.history.to_tree(), self.state, self.trainable]

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case [history, dict(state), bytes() | None as trainable] if is_state(state):
                return cls(History.from_tree(history), state, trainable)
        raise ProtocolError("a snapshot holds something other than a training state")


Update: TypeAlias = Round | Snapshot


def _to_tree(by_peer: Mapping[PeerId, T]) -> dict[bytes, T]:
    return {bytes(peer): by_peer[peer] for peer in sorted(by_peer)}


def _from_tree(by_bytes: dict[Any, T]) -> dict[PeerId, T]:
    try:
        return {PeerId(raw): value for raw, value in by_bytes.items()}
    except (TypeError, ValueError):
        raise ProtocolError("a replayed round names a peer wrongly") from None
