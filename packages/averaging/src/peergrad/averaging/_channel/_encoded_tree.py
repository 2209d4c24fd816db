"""A tree of tensors and plain values takes this form in order to cross a `TensorChannel`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from peergrad.averaging._channel._outline import MAX_OUTLINE_BYTES, MAX_TREE_BYTES, Outline, size_of
from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._codecs._trees import TensorEncoding, accept, encode
from peergrad.averaging._tensors._bus import copy_to_host, move
from peergrad.averaging._tensors._checks import is_flat_on_cpu
from peergrad.averaging._tensors._device import HOST, Device
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.utils import UsageError


@dataclass(frozen=True, eq=False)
class EncodedTree:
    """Holds a tree's outline, and on the host the bytes that stand for each of its tensors."""

    outline: Outline
    payloads: list[torch.Tensor]
    encodings: Mapping[int, TensorEncoding]
    """By position, these payloads are a codec's. The others are the tensors themselves."""

    @classmethod
    def of(cls, tree: Any, codec: CodecChoice) -> Self:
        """Shares the memory of contiguous tensors on the CPU, unless the codec makes them smaller.

        A tensor that holds NaN or infinity travels as it is, whatever the codec.
        """
        try:
            packed = PackedState.of(tree)
        except UsageError as error:
            raise UsageError(_describe_stranger(tree, "") or str(error)) from None
        _require_sendable(packed)
        encoded, encodings = encode(packed, codec)
        copies = iter(copy_to_host([each for each in encoded.tensors if not _is_flat(each)]))
        payloads = [each.detach() if _is_flat(each) else next(copies) for each in encoded.tensors]
        return cls(Outline.parse(packed.outline), payloads, encodings)

    @classmethod
    def empty(cls, outline: Outline, signatures: Mapping[int, str], codec: CodecChoice) -> Self:
        """Makes room for what a peer has announced, or raises `ProtocolError`."""
        encodings = accept(outline.shapes, signatures, codec)
        payloads = [
            HOST.empty([encodings[index].nbytes], torch.uint8)
            if index in encodings
            else HOST.empty(each.shape, each.dtype)
            for index, each in enumerate(outline.shapes.tensors)
        ]
        return cls(outline, payloads, encodings)

    @property
    def nbytes(self) -> int:
        """The tree takes this much once it is decoded."""
        return self.outline.nbytes

    def decode(self, device: torch.device) -> Any:
        """Tensors on the CPU may share this object's memory. A bad payload is a `ProtocolError`."""
        tensors = []
        for index, like in enumerate(self.outline.shapes.tensors):
            tensor = self.payloads[index]
            if encoding := self.encodings.get(index):
                encoding.bound.require_finite(tensor)
                place = Device.of(device) if encoding.bound.runs_on(device) else HOST
                out = place.empty(like.shape, like.dtype)
                tensor = encoding.bound.decode_sum([tensor], [1.0], out)
            tensors.append(move(tensor, device).detach())
        return self.outline.fill(tensors)

    def copy(self) -> Self:
        return replace(self, payloads=copy_to_host(self.payloads))


def _describe_stranger(tree: Any, path: str) -> str | None:
    if isinstance(tree, dict | list | tuple):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        found = (_describe_stranger(each, key if type(key) is str else path) for key, each in items)
        return next(filter(None, found), None)
    if isinstance(tree, torch.Tensor | int | float | str | bytes | bytearray | None):
        return None
    return (
        f"there is a {type(tree).__name__}{f' in {path!r}' if path else ''}, and only tensors, "
        "numbers, text, bytes and None can travel, in dicts, lists and tuples"
    )


def _is_flat(tensor: torch.Tensor) -> bool:
    return is_flat_on_cpu(tensor) and not tensor.is_conj()


def _require_sendable(packed: PackedState) -> None:
    for each in packed.tensors:
        if each.layout != torch.strided or each.is_nested or each.is_quantized or each.is_meta:
            raise UsageError("only dense tensors can be sent, and no sparse, nested or meta ones")
    for what, size, limit in (
        ("plain values and shapes", len(packed.outline), MAX_OUTLINE_BYTES),
        ("tensors", size_of(packed), MAX_TREE_BYTES),
    ):
        if size > limit:
            raise UsageError(f"the {what} take {size:,} bytes, and the limit is {limit:,}")
