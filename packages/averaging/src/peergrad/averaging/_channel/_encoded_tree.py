"""A tree of tensors and plain values takes this form in order to cross a `TensorChannel`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._codecs._trees import TensorEncoding, accept, encode
from peergrad.averaging._tensors._bus import copy_to_host, move
from peergrad.averaging._tensors._checks import is_flat_on_cpu
from peergrad.averaging._tensors._device import HOST, Device
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.utils import UsageError

MAX_TREE_BYTES = 2**34
# The loop parses an outline, which takes it up to a few tenths of a second.
MAX_OUTLINE_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class EncodedTree:
    """Holds a tree's outline, and on the host the bytes that stand for each of its tensors."""

    outline: bytes
    payloads: list[torch.Tensor]
    encodings: Mapping[int, TensorEncoding]
    """By position, these payloads are a codec's. The others are the tensors themselves."""
    nbytes: int
    """The tree takes this much once it is decoded."""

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
        payloads = [each.detach() for each in encoded.tensors]
        scattered = [i for i, each in enumerate(payloads) if each.is_conj() or not _is_flat(each)]
        for index, copy in zip(
            scattered, copy_to_host([payloads[i] for i in scattered]), strict=True
        ):
            payloads[index] = copy
        return cls(packed.outline, payloads, encodings, size_of(packed))

    @classmethod
    def empty(cls, shapes: PackedState, signatures: Mapping[int, str], codec: CodecChoice) -> Self:
        """Makes room for what a peer has announced, or raises `ProtocolError`."""
        encodings = accept(shapes, signatures, codec)
        payloads = [
            HOST.empty([encodings[index].nbytes], torch.uint8)
            if index in encodings
            else HOST.empty(each.shape, each.dtype)
            for index, each in enumerate(shapes.tensors)
        ]
        return cls(shapes.outline, payloads, encodings, size_of(shapes))

    def shapes(self) -> PackedState:
        """Returns the tree with tensors of the right shapes and dtypes, which must not be read."""
        if not self.encodings:
            return PackedState(self.outline, self.payloads)
        return PackedState.empty(self.outline, device="meta")

    def decode(self, device: torch.device) -> PackedState:
        """Tensors on the CPU may share this object's memory. A bad payload is a `ProtocolError`."""
        tensors = []
        for index, like in enumerate(self.shapes().tensors):
            tensor = self.payloads[index]
            if encoding := self.encodings.get(index):
                encoding.bound.require_finite(tensor)
                place = Device.of(device) if encoding.bound.runs_on(device) else HOST
                out = place.empty(like.shape, like.dtype)
                tensor = encoding.bound.decode_sum([tensor], [1.0], out)
            tensors.append(move(tensor, device).detach())
        return PackedState(self.outline, tensors)

    def copy(self) -> Self:
        return replace(self, payloads=copy_to_host(self.payloads))


def size_of(packed: PackedState) -> int:
    return len(packed.outline) + sum(each.nbytes for each in packed.tensors)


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
    return is_flat_on_cpu(tensor) or (tensor.is_cpu and not tensor.numel())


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
