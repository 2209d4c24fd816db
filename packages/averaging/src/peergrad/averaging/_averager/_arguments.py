"""A call's arguments are checked on the caller's thread, and sorted by the part that needs them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypedDict

import torch

from peergrad.averaging._allreduce._encoded import EncodedTensors
from peergrad.averaging._allreduce._input import MAX_ATTACHMENT_BYTES, AllReduceInput
from peergrad.averaging._averager._config import AveragerConfig
from peergrad.averaging._codecs._buckets import CodecArgument, check_choices, check_labels
from peergrad.averaging._codecs._feedback import ErrorFeedback
from peergrad.averaging._group._group import MAX_METADATA_BYTES, Group
from peergrad.averaging._matchmaking._wait_list import WaitList
from peergrad.averaging._tensors._checks import check_tensors
from peergrad.averaging._tensors._device import Fence
from peergrad.averaging._tensors._module_buffers import check_buffers, check_changed
from peergrad.p2p import PeerId
from peergrad.utils import (
    UsageError,
    require_name,
    require_number,
    require_plain_function,
    serialize,
)

DEFAULT_PATIENCE_SECONDS = 5.0
MAX_SKIP_REASON_CHARACTERS = 200

Tensors: TypeAlias = Iterable[torch.Tensor] | EncodedTensors


class SearchOptions(TypedDict, total=False):
    """These are the keywords of `form_group`."""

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
    """These are the keywords of `average`."""

    group: Group | None
    retry: bool
    error_feedback: ErrorFeedback | None
    keep_payloads: bool
    attachment: bytes
    skip_if: Callable[[Group], str | None] | None


@dataclass(frozen=True, kw_only=True)
class MatchmakingArguments:
    """Says with whom a call may average, and what it tells them."""

    topic: str
    metadata: bytes
    wait_for: WaitList | None
    patience: float


@dataclass(frozen=True, kw_only=True)
class CallArguments:
    """Holds the checked arguments of one call."""

    input: AllReduceInput
    matchmaking: MatchmakingArguments
    group: Group | None
    timeout: float | None
    retry: bool
    keep_payloads: bool
    skip_if: Callable[[Group], str | None] | None

    @classmethod
    def of(
        cls,
        us: PeerId,
        config: AveragerConfig,
        tensors: Tensors,
        options: CallOptions,
    ) -> Self:
        """Raises `UsageError` for a bad one. Call it on the thread that computed the tensors."""
        if (group := options.get("group")) is not None:
            options = _with_defaults_from(group, us, options)
        timeout, skip_if = options.get("timeout"), options.get("skip_if")
        require_plain_function("skip_if", skip_if, allow_none=True)
        return cls(
            matchmaking=_check_matchmaking(options),
            input=_check_input(config, tensors, options),
            group=group,
            timeout=None if timeout is None else require_number("timeout", timeout),
            retry=options.get("retry", True),
            keep_payloads=options.get("keep_payloads", False)
            or isinstance(tensors, EncodedTensors),
            skip_if=skip_if,
        )

    def reason_to_skip(self, group: Group) -> str:
        """Returns why our values must stay out of this group's mean, or nothing."""
        reason = self.skip_if and self.skip_if(group)
        if not isinstance(reason, str | None):
            raise UsageError(f"skip_if must return a reason or None, not {reason!r:.80}")
        return (reason or "")[:MAX_SKIP_REASON_CHARACTERS]


def require_known(function: str, options: Mapping[str, object], known: frozenset[str]) -> None:
    """Raises Python's own error for an unknown keyword, under the public function's name."""
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")


def _with_defaults_from(group: Group, us: PeerId, given: CallOptions) -> CallOptions:
    if not isinstance(group, Group):
        raise UsageError(f"group must be a Group, not {type(group).__name__}")
    if us not in group.members:
        raise UsageError(f"the group {group.id!r} lacks this peer, {us}")
    if (metadata := given.get("metadata")) is not None and metadata != group.metadata.get(us):
        raise UsageError("metadata is part of a group: give it when the group is formed")
    options = given.copy()
    options["metadata"] = group.metadata.get(us)
    if given.get("weight") is None:
        options["weight"] = group.weights[us]
    return options


def _check_matchmaking(options: CallOptions) -> MatchmakingArguments:
    wait_for, group = options.get("wait_for"), options.get("group")
    if not isinstance(wait_for, WaitList | None) and not (
        isinstance(wait_for, Collection) and all(isinstance(each, PeerId) for each in wait_for)
    ):
        raise UsageError(f"wait_for must be a collection of PeerId, not {wait_for!r:.80}")
    if (topic := options.get("topic")) is not None:
        topic = require_name("topic", topic)
    elif group is not None and (topic := group.topic) is None:
        topic, wait_for = f"the group {group.id}", group.members
    try:
        metadata = serialize(options.get("metadata"), max_bytes=MAX_METADATA_BYTES)
    except UsageError as error:
        raise UsageError(f"bad metadata: {error}") from None
    patience = options.get("patience", DEFAULT_PATIENCE_SECONDS)
    return MatchmakingArguments(
        topic=topic or "",
        metadata=metadata,
        wait_for=WaitList.of(wait_for) if isinstance(wait_for, Collection) else wait_for,
        patience=require_number("patience", patience, allow_zero=True),
    )


def _require_ready(encoded: EncodedTensors, weight: float, options: Mapping[str, object]) -> None:
    for name in "codec", "names", "roles", "error_feedback", "clip":
        if options.get(name) is not None:
            raise UsageError(f"{name} cannot be used with tensors that have been encoded already")
    if weight and (encoded.fence is None or encoded.count < len(encoded.like)):
        raise UsageError("add every tensor to the EncodedTensors, and then call its finish()")


def _check_input(config: AveragerConfig, given: Tensors, options: CallOptions) -> AllReduceInput:
    encoded = given if isinstance(given, EncodedTensors) else None
    tensors = check_tensors(given) if encoded is None else encoded.like
    buffers = check_buffers(options.get("buffers", ()))
    codec, weight = options.get("codec"), options.get("weight")
    weight = 1.0 if weight is None else require_number("weight", weight, allow_zero=True)
    if encoded is not None:
        _require_ready(encoded, weight, {**options, "clip": config.clip})
    if not isinstance(feedback := options.get("error_feedback"), ErrorFeedback | None):
        raise UsageError(f"error_feedback must be an ErrorFeedback, not {feedback!r:.80}")
    if not isinstance(attachment := options.get("attachment", b""), bytes):
        raise UsageError(f"attachment must be bytes, not {type(attachment).__name__}")
    if (size := len(attachment)) > MAX_ATTACHMENT_BYTES:
        raise UsageError(f"attachment has {size:,} bytes; the limit is {MAX_ATTACHMENT_BYTES:,}")
    return AllReduceInput(
        tensors=tensors,
        encoded=encoded,
        buffers=buffers,
        changed=check_changed(options.get("changed"), buffers),
        attachment=attachment,
        weight=weight,
        codec=config.codec if codec is None else check_choices(codec),
        names=check_labels("names", options.get("names"), len(tensors)),
        roles=check_labels("roles", options.get("roles"), len(tensors)),
        error_feedback=feedback,
        clip=config.clip,
        fence=Fence([*tensors, *buffers]),
    )
