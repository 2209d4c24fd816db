"""Defines the updates by which a state moves on: rounds and snapshots."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import torch

from peergrad.averaging import PackedState, RoundResult
from peergrad.optim._edits._patches import Patches
from peergrad.optim._edits._vote import digest_of_indices
from peergrad.optim._ledger._ledger import Ledger
from peergrad.optim._local._round_metadata import RoundMetadata, proposals_in
from peergrad.optim._runner._rounds import step_spec
from peergrad.optim._state._fingerprints import abridge, fingerprints
from peergrad.optim._state._history import History
from peergrad.optim._state._state import State, are_flags, is_state
from peergrad.optim._state._tree import UNLIMITED_BYTES, digest_of_tree, tensors_in
from peergrad.optim.strategy import StepSpec
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, serialize

T = TypeVar("T")

MAX_SAMPLES_PER_PEER = 2**48


@dataclass(frozen=True, eq=False, kw_only=True)
class Round:
    """A round is all that it takes to go from one step to the next. Nothing writes to its tensors.

    Its history hashes all of it that decides the step, so a copy that was altered can be told.
    An *empty round* had no samples. It changes the ledger or ends the run, and is no step.
    """

    parent: History
    history: History
    """In a replayed round it is only the donor's claim, until `verify` has passed."""
    result: RoundResult
    trainable: bytes
    means: list[torch.Tensor]
    """`_kept_means` gives their form."""
    buffers: dict[int, Any]
    patches: Patches = field(default_factory=dict)
    """They come before the step. Unlike hardware may differ in them, so the history omits them."""
    ledger: Ledger = field(default_factory=Ledger)
    """This is the ledger that it leaves."""
    may_be_last: bool = False
    """It was planned with this in its `StepSpec`."""
    is_replayed: bool = False
    """It is True if the round came from a donor, and we took no part in it."""

    @classmethod
    def after(cls, parent: History, result: RoundResult, *, is_final: bool, **content: Any) -> Self:
        """Returns the round that we have just taken part in. It reads every tensor."""
        contributors = {peer: weight for peer, weight in result.weights.items() if weight}
        unnamed = cls(
            parent=parent,
            history=parent.with_end(is_final),
            result=replace(result, weights=contributors, payloads={}, attachments={}),
            **content,
        )
        return replace(unnamed, history=unnamed._true_history())

    def verify(self) -> None:
        """Raises `ProtocolError` unless the content leads to `history`. It reads every tensor."""
        first = min(self.result.weights, default=None)
        edited = b"" if first is None else RoundMetadata.of(self.result, first).edit.tensors
        if self._true_history() != self.history or edited != digest_of_indices(self.patches):
            raise ProtocolError(
                f"the round of step {self.history.step} is not the one that its history names"
            )

    @property
    def is_empty(self) -> bool:
        return not self.result.weights

    @property
    def step_spec(self) -> StepSpec:
        return step_spec(self.trainable, self.parent.step, may_be_last=self.may_be_last)

    @property
    def samples(self) -> int:
        return sum(min(int(each), MAX_SAMPLES_PER_PEER) for each in self.result.weights.values())

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @cached_property
    def tensor_count(self) -> int:
        return len(self.tensors)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.means + tensors_in([self.buffers, self.patches])

    def to_tree(self) -> Any:
        """Returns plain data and tensors, which on like hardware are the same on every peer."""
        result, histories = self.result, [self.parent.to_tree(), self.history.to_tree()]
        by_peer = [_to_tree(each) for each in (result.weights, result.metadata, result.excluded)]
        content = [self.trainable, self.means, self.buffers, dict(self.patches)]
        return [histories, result.id, by_peer, *content, self.ledger.to_tree(), self.may_be_last]

    @classmethod
    def from_tree(cls, tree: object, *, is_replayed: bool = True) -> Self:
        """Checks only the form, so the tensors need have no values yet. See `verify`."""
        match tree:
            case [
                [parent, history],
                str(round_id),
                [dict(weights), dict(metadata), dict(excluded)],
                bytes(trainable),
                list(means),
                dict(buffers),
                dict(patches),
                ledger,
                bool(may_be_last),
            ] if (
                all(isinstance(each, torch.Tensor) for each in means)
                and (weights or not (means or buffers))
                and all(type(index) is int and abs(index) < 2**31 for index in [*buffers, *patches])
                and all(type(each) is float and 0 < each < torch.inf for each in weights.values())
            ):
                result = bare_result(
                    round_id,
                    _from_tree(weights),
                    _from_tree(metadata),
                    _from_tree(excluded),
                    changed=tuple(buffers),
                )
                return cls(
                    parent=History.from_tree(parent),
                    history=History.from_tree(history),
                    result=result,
                    trainable=trainable,
                    means=means,
                    buffers=buffers,
                    patches=patches,
                    ledger=Ledger.from_tree(ledger),
                    may_be_last=may_be_last,
                    is_replayed=is_replayed,
                )
        raise ProtocolError("a replayed round is malformed")

    def _true_history(self) -> History:
        """The reasons for exclusions are left out, since they decide nothing."""
        result = self.result
        plain: list[Any] = [
            result.id,
            _to_tree(result.weights),
            _to_tree(result.metadata),
            self.trainable,
        ]
        plain += [self.ledger.to_tree(), self.may_be_last, self.history.is_final]
        digest = digest_of_tree([serialize(plain), self.means, self.buffers])
        if self.is_empty:
            return self.parent.extend_by_empty_round(digest).with_end(self.history.is_final)
        proposals, samples = proposals_in(result), self.samples
        repeated = (
            proposals[p].repeated_samples for p in map(str, result.weights) if p in proposals
        )
        samples = max(samples - sum(repeated), 0)
        return self.parent.extend(samples, digest).with_end(self.history.is_final)


@dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot:
    """A snapshot is the whole shared state of one step. It knows its weights by their index."""

    history: History
    state: State
    trainable: bytes | None = None
    """It says which parameters are trained, and is None for a checkpoint, which lacks that."""
    toggled: dict[int, bool] = field(default_factory=dict)
    """These parameters have been frozen or unfrozen in the course of the run."""
    codecs: list[str] = field(default_factory=list)
    frozen: dict[int, bytes] = field(default_factory=dict)
    """These weights have these short fingerprints. They are never copied, and may be left out."""
    open_edits: dict[int, bytes] = field(default_factory=dict)
    """No round has accepted the edits of these weights, which had these fingerprints before."""
    is_replayed: ClassVar[bool] = True

    @property
    def left_out(self) -> list[int]:
        """These frozen weights are on the meta device. A load keeps the model's own."""
        weights = list(self.state["weights"].values())
        return sorted(index for index in self.frozen if weights[index].is_meta)

    def without_frozen(self) -> Self:
        weights = list(self.state["weights"].values())
        return self.with_weights({index: _on_meta(weights[index]) for index in self.frozen})

    def with_weights(self, by_index: Mapping[int, torch.Tensor]) -> Self:
        pairs = enumerate(self.state["weights"].items())
        weights = {name: by_index.get(index, each) for index, (name, each) in pairs}
        return replace(self, state=self.state | {"weights": weights})

    def altered(self, indices: Iterable[int]) -> list[str]:
        """Names those of these frozen weights whose values are not the right ones."""
        weights = list(self.state["weights"].items())
        marks = {weights[index][0]: self.frozen[index] for index in indices}
        found = fingerprints({name: self.state["weights"][name] for name in marks})
        return [name for name, mark in marks.items() if abridge(found[name]) != mark]

    def to_tree(self) -> Any:
        """An empty tensor keeps the place of each weight that is left out."""
        weights, empty = list(self.state["weights"].items()), torch.empty(0, device="cpu")
        left_out = PackedState.of(dict(weights[index] for index in self.left_out)).outline
        state = self.with_weights(dict.fromkeys(self.left_out, empty)).state
        marks = [self.toggled, self.codecs, self.frozen, self.open_edits, left_out]
        return [self.history.to_tree(), state, self.trainable, *marks]

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case [
                history,
                dict(state),
                bytes() | None as trainable,
                dict(toggled),
                list(codecs),
                dict(frozen),
                dict(open_edits),
                bytes(left_out),
            ] if (
                is_state(state := _with_left_out(state, left_out))
                and are_flags(toggled, state)
                and all(isinstance(each, str) for each in codecs)
                and all(
                    type(index) is int
                    and 0 <= index < len(state["weights"])
                    and type(mark) is bytes
                    for index, mark in [*frozen.items(), *open_edits.items()]
                )
            ):
                Ledger.from_tree(state["ledger"])
                return cls(
                    history=History.from_tree(history),
                    state=state,
                    trainable=trainable,
                    toggled=toggled,
                    codecs=codecs,
                    frozen=frozen,
                    open_edits=open_edits,
                )
        raise ProtocolError("a snapshot holds something other than a training state")


Update: TypeAlias = Round | Snapshot


def bare_result(
    round_id: str,
    weights: Mapping[PeerId, float],
    metadata: Mapping[PeerId, Any],
    excluded: Mapping[PeerId, str],
    *,
    changed: tuple[int, ...] = (),
) -> RoundResult:
    """Returns a result that says nothing of what the round has cost."""
    return RoundResult(
        id=round_id,
        weights=weights,
        metadata=metadata,
        excluded=excluded,
        clipped={},
        changed=changed,
        attempts=0,
        bytes_sent=0,
        bytes_received=0,
        seconds={},
    )


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _with_left_out(state: dict[str, Any], outline: bytes) -> Any:
    left_out = PackedState.empty(outline, device="meta", max_bytes=UNLIMITED_BYTES).unpack()
    are_dicts = isinstance(left_out, dict) and isinstance(state.get("weights"), dict)
    return state | {"weights": state["weights"] | left_out} if are_dicts else None


def _to_tree(by_peer: Mapping[PeerId, T]) -> dict[bytes, T]:
    return {bytes(peer): by_peer[peer] for peer in sorted(by_peer)}


def _from_tree(by_bytes: dict[Any, T]) -> dict[PeerId, T]:
    try:
        return {PeerId(raw): value for raw, value in by_bytes.items()}
    except (TypeError, ValueError):
        raise ProtocolError("a replayed round names a peer wrongly") from None
