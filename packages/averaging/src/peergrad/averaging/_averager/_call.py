"""The checked arguments of one call, and the account of what it has cost."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

import torch

from peergrad.averaging._codecs._buckets import Choices, CodecArgument, check_choices, check_labels
from peergrad.averaging._codecs._feedback import ErrorFeedback
from peergrad.averaging._group._group import MAX_METADATA_BYTES, Group
from peergrad.averaging._matchmaking._wait_list import WaitList
from peergrad.averaging._tensors._module_buffers import check_buffers, check_changed
from peergrad.averaging._tensors._tensors import check_tensors, mark_pending_work
from peergrad.p2p import PeerId
from peergrad.utils import Clock, UsageError, require_name, require_number, serialize

DEFAULT_PATIENCE_SECONDS = 5.0
PHASES = ("prepare", "matchmaking", "exchange", "commit", "apply")


class SearchOptions(TypedDict, total=False):
    buffers: Iterable[torch.Tensor]
    changed: Collection[int] | None
    codec: CodecArgument | None
    names: Sequence[str] | None
    roles: Sequence[str] | None
    weight: float | None
    metadata: Any
    timeout: float | None
    topic: str | None
    wait_for: Collection[PeerId] | WaitList | None
    patience: float


class CallOptions(SearchOptions, total=False):
    group: Group | None
    retry: bool
    error_feedback: ErrorFeedback | None
    keep_payloads: bool


def require_known(function: str, options: Mapping[str, object], known: frozenset[str]) -> None:
    """Python's own error would name the private function that the options are passed on to."""
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")


@dataclass(frozen=True)
class Call:
    tensors: list[torch.Tensor]
    buffers: list[torch.Tensor]
    changed: frozenset[int]
    codec: Choices | None
    names: list[str] | None
    roles: list[str] | None
    error_feedback: ErrorFeedback | None
    keep_payloads: bool
    pending_work: list[torch.cuda.Event]
    weight: float
    metadata: bytes
    timeout: float | None
    topic: str
    wait_for: WaitList | None
    patience: float
    group: Group | None
    retry: bool

    @classmethod
    def of(
        cls,
        us: PeerId,
        tensors: Iterable[torch.Tensor],
        *,
        buffers: Iterable[torch.Tensor] = (),
        changed: Collection[int] | None = None,
        codec: CodecArgument | None = None,
        names: Sequence[str] | None = None,
        roles: Sequence[str] | None = None,
        error_feedback: ErrorFeedback | None = None,
        keep_payloads: bool = False,
        weight: float | None = None,
        metadata: Any = None,
        timeout: float | None = None,
        topic: str | None = None,
        wait_for: Collection[PeerId] | WaitList | None = None,
        patience: float = DEFAULT_PATIENCE_SECONDS,
        group: Group | None = None,
        retry: bool = True,
    ) -> Self:
        if not isinstance(wait_for, WaitList | None) and not (
            isinstance(wait_for, Collection) and all(isinstance(each, PeerId) for each in wait_for)
        ):
            raise UsageError(f"wait_for must be a collection of PeerId, not {wait_for!r:.80}")
        topic = None if topic is None else require_name("topic", topic)
        if group is not None:
            if not isinstance(group, Group):
                raise UsageError(f"group must be a Group, not {type(group).__name__}")
            if us not in group.members:
                raise UsageError(f"the group {group.id!r} lacks this peer, {us}")
            weight = group.weights[us] if weight is None else weight
            if metadata is not None and metadata != group.metadata.get(us):
                raise UsageError("metadata is part of a group: give it when the group is formed")
            metadata = group.metadata.get(us)
            if topic is None and (topic := group.topic) is None:
                topic, wait_for = f"the group {group.id}", group.members
        try:
            encoded_metadata = serialize(metadata, max_bytes=MAX_METADATA_BYTES)
        except UsageError as error:
            raise UsageError(f"bad metadata: {error}") from None
        tensors, buffers = check_tensors(tensors), check_buffers(buffers)
        if error_feedback is not None and not isinstance(error_feedback, ErrorFeedback):
            raise UsageError(f"error_feedback must be an ErrorFeedback, not {error_feedback!r:.80}")
        return cls(
            tensors=tensors,
            buffers=buffers,
            changed=check_changed(changed, buffers),
            codec=None if codec is None else check_choices(codec),
            names=check_labels("names", names, len(tensors)),
            roles=check_labels("roles", roles, len(tensors)),
            error_feedback=error_feedback,
            keep_payloads=keep_payloads,
            pending_work=mark_pending_work([*tensors, *buffers]),
            weight=1.0 if weight is None else require_number("weight", weight, allow_zero=True),
            metadata=encoded_metadata,
            timeout=None if timeout is None else require_number("timeout", timeout),
            topic=topic or "",
            wait_for=WaitList.of(wait_for) if isinstance(wait_for, Collection) else wait_for,
            patience=require_number("patience", patience, allow_zero=True),
            group=group,
            retry=retry,
        )


@dataclass
class Costs:
    """Summed over all the attempts of a call."""

    clock: Clock
    attempts: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started_at = self.clock()
        try:
            yield
        finally:
            self.seconds[phase] += self.clock() - started_at
