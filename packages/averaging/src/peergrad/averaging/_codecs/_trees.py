"""A sender chooses which tensors of a tree travel encoded, and the receiver checks that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from peergrad.averaging._codecs._bound import BoundCodec, bind
from peergrad.averaging._codecs._choices import choose, signature
from peergrad.averaging._codecs._codec import CodecChoice, TensorInfo
from peergrad.averaging._codecs._lossless import Lossless
from peergrad.averaging._errors import CodecError
from peergrad.averaging._tensors._checks import FLOAT_DTYPES, is_finite
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.utils import ProtocolError

MAX_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class TensorEncoding:
    """Says how one tensor travels."""

    signature: str
    bound: BoundCodec = field(compare=False)
    nbytes: int = field(compare=False)


def encode(
    packed: PackedState, choice: CodecChoice
) -> tuple[PackedState, dict[int, TensorEncoding]]:
    """Returns it with payloads in place of some tensors, and by position, how those were made."""
    if isinstance(choice, Lossless):
        return packed, {}
    tensors, encodings = list(packed.tensors), {}
    for position, info in enumerate(_describe(packed)):
        if encoding := _encoding_for(info, choice):
            values = tensors[position].detach().to_dense()
            if not values.is_meta and is_finite(values):
                tensors[position], encodings[position] = encoding.bound.encode(values), encoding
    return PackedState(packed.outline, tensors), encodings


def accept(
    packed: PackedState, signatures: Mapping[int, str], choice: CodecChoice
) -> dict[int, TensorEncoding]:
    """Raises `ProtocolError` unless we would have encoded those tensors just as the sender did."""
    infos, encodings = _describe(packed) if signatures else [], {}
    for position, theirs in signatures.items():
        if not 0 <= position < len(infos):
            raise ProtocolError(f"it encodes tensor {position} of {len(infos)}")
        try:
            ours = _encoding_for(info := infos[position], choice)
        except CodecError as error:  # Perhaps it is only this sender's tree that it cannot handle.
            raise ProtocolError(str(error)) from error
        if ours is None or ours.signature != theirs:
            raise ProtocolError(
                f"it sends {info.name!r:.{MAX_QUOTED_CHARACTERS}} with the codec "
                f"{theirs!r:.{MAX_QUOTED_CHARACTERS}}, and here that tensor takes "
                f"{ours.signature if ours else 'none'!r}; give both sides the same `codec`"
            )
        encodings[position] = ours
    return encodings


def _encoding_for(info: TensorInfo, choice: CodecChoice) -> TensorEncoding | None:
    if info.dtype not in FLOAT_DTYPES or isinstance(codec := choose(choice, info), Lossless):
        return None
    bound = bind(codec, info.dtype)
    nbytes = bound.payload_bytes(info.shape)
    # Padding can outweigh a small tensor. That one stays exact, and no payload exceeds `max_bytes`.
    is_smaller = nbytes < Lossless().payload_bytes(info.shape, info.dtype)
    return TensorEncoding(signature(codec), bound, nbytes) if is_smaller else None


def _describe(packed: PackedState) -> list[TensorInfo]:
    """It goes by the outline, so that both sides see the same keys."""
    return [
        TensorInfo(
            name=".".join(path),
            role=path[0] if path else "",
            shape=tuple(tensor.shape),
            dtype=tensor.dtype,
        )
        for path, tensor in _walk(packed.unpack(), ())
    ]


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    """Yields each tensor with its path, in the order of `PackedState.tensors`."""
    if isinstance(node, torch.Tensor):
        yield path, node
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk(child, (*path, str(key)))
