"""The checked arguments of one call to average."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypedDict

import torch

from peergrad.averaging._group import MAX_METADATA_BYTES
from peergrad.averaging._tensors import check_tensors
from peergrad.p2p import PeerId
from peergrad.utils import UsageError, require_name, require_number, serialize

DEFAULT_PATIENCE_SECONDS = 5.0


class CallOptions(TypedDict, total=False):
    weight: float
    metadata: Any
    timeout: float | None
    topic: str | None
    wait_for: Collection[PeerId] | None
    patience: float


@dataclass(frozen=True)
class Call:
    tensors: list[torch.Tensor]
    weight: float
    metadata: bytes
    timeout: float | None
    topic: str
    wait_for: frozenset[PeerId] | None
    patience: float

    @classmethod
    def of(
        cls,
        tensors: Iterable[torch.Tensor],
        *,
        weight: float = 1.0,
        metadata: Any = None,
        timeout: float | None = None,
        topic: str | None = None,
        wait_for: Collection[PeerId] | None = None,
        patience: float = DEFAULT_PATIENCE_SECONDS,
    ) -> Self:
        if wait_for is not None and not (
            isinstance(wait_for, Collection) and all(isinstance(each, PeerId) for each in wait_for)
        ):
            raise UsageError(f"wait_for must be a collection of PeerId, not {wait_for!r:.80}")
        try:
            encoded_metadata = serialize(metadata, max_bytes=MAX_METADATA_BYTES)
        except UsageError as error:
            raise UsageError(f"bad metadata: {error}") from None
        return cls(
            tensors=check_tensors(tensors),
            weight=require_number("weight", weight, allow_zero=True),
            metadata=encoded_metadata,
            timeout=None if timeout is None else require_number("timeout", timeout),
            topic="" if topic is None else require_name("topic", topic),
            wait_for=None if wait_for is None else frozenset(wait_for),
            patience=require_number("patience", patience, allow_zero=True),
        )
