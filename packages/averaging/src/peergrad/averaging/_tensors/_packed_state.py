"""A nested state is packed so that it can be saved and sent without pickle."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch

from peergrad.averaging._tensors._bus import copy_to_host
from peergrad.averaging._tensors._checks import describe
from peergrad.averaging._tensors._device import Device
from peergrad.averaging._tensors._memory import bytes_of
from peergrad.utils import ProtocolError, UsageError, deserialize, map_leaves, serialize

DEFAULT_MAX_STATE_BYTES = 2**36
MAX_DIMENSIONS = 64
# Strides must fit in 64 bits, even those of a tensor with no elements.
MAX_EXTENT_BYTES = 2**60
# A safetensors file's header has room for a little more.
MAX_TENSORS = 1_000_000
# A tensor takes three containers and some 50 bytes, apart from its key and the dict that it is in.
MAX_OUTLINE_CONTAINERS = 4 * MAX_TENSORS
MAX_OUTLINE_BYTES = 2**27

_OUTLINE_LIMITS = {"max_bytes": MAX_OUTLINE_BYTES, "max_containers": MAX_OUTLINE_CONTAINERS}
_TENSOR = "<peergrad: tensor>"


@dataclass(frozen=True, eq=False)
class PackedState:
    """Holds a nesting of dicts, lists, tuples and plain values apart from the tensors in it."""

    outline: bytes
    """It has all but the tensors' values. Checkpoints hash it, so its format is fixed."""
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, state: Any) -> Self:
        """Copies nothing, and reads only the dtype and shape of each tensor."""
        tensors = []

        def take(leaf: Any) -> Any:
            if _is_description(leaf):
                raise UsageError(f"a state cannot have the key {_TENSOR!r}")
            if not isinstance(leaf, torch.Tensor):
                return leaf
            tensors.append(leaf)
            return {_TENSOR: describe([leaf])[0]}

        outline = map_leaves(state, take, is_leaf=_is_description)
        if len(tensors) > MAX_TENSORS:
            raise UsageError(
                f"the state has {len(tensors):,} tensors, and the limit is {MAX_TENSORS:,}"
            )
        return cls(serialize(outline, **_OUTLINE_LIMITS), tensors)

    @classmethod
    def empty(
        cls,
        outline: bytes,
        *,
        device: torch.device | str = "cpu",
        max_bytes: int = DEFAULT_MAX_STATE_BYTES,
    ) -> Self:
        """Allocates the tensors of `outline`. On the device `"meta"`, they take no memory.

        An outline that is malformed, or describes more than `max_bytes`, is a `ProtocolError`.
        """
        layouts: list[tuple[torch.dtype, tuple[int, ...]]] = []

        def note(leaf: Any) -> None:
            if _is_description(leaf):
                layouts.append(_parse(leaf[_TENSOR]))

        map_leaves(deserialize(outline, **_OUTLINE_LIMITS), note, is_leaf=_is_description)
        size = sum(math.prod(shape) * dtype.itemsize for dtype, shape in layouts)
        if size > max_bytes:
            raise ProtocolError(f"the state takes {size:,} bytes, and the limit is {max_bytes:,}")
        place = Device.of(torch.device(device))
        return cls(outline, [place.empty(shape, dtype) for dtype, shape in layouts])

    def unpack(self) -> Any:
        """Returns the state, with `tensors` in their places."""
        tensors = iter(self.tensors)
        return map_leaves(
            deserialize(self.outline, **_OUTLINE_LIMITS),
            lambda leaf: next(tensors) if _is_description(leaf) else leaf,
            is_leaf=_is_description,
        )

    def raw(self) -> Iterator[memoryview]:
        """Yields each tensor's bytes: its own memory if it is contiguous on the CPU, or a copy."""
        return map(memory_of, self.tensors)


def _is_description(node: object) -> bool:
    return isinstance(node, dict) and _TENSOR in node


def _parse(description: object) -> tuple[torch.dtype, tuple[int, ...]]:
    match description:
        case str(name), tuple(shape) if (
            isinstance(dtype := vars(torch).get(name), torch.dtype)
            and not name.startswith("q")  # A quantised tensor is more than its bytes.
            and len(shape) <= MAX_DIMENSIONS
            and all(type(size) is int and size >= 0 for size in shape)
            and math.prod(filter(None, shape)) * dtype.itemsize <= MAX_EXTENT_BYTES
        ):
            return dtype, shape
    raise ProtocolError(f"a state describes a tensor wrongly: {description!r:.80}")


def memory_of(tensor: torch.Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(bytearray())
    tensor = tensor.detach().to_dense()
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = copy_to_host([tensor])[0]
    # `view` would keep the odd stride that a single element may have.
    return bytes_of(tensor.as_strided((tensor.numel(),), (1,)))
