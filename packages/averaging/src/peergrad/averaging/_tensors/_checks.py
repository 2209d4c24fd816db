"""These functions say what a tensor is, and whether it can be averaged. None changes one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from peergrad.averaging._tensors._bus import copy_to_host
from peergrad.utils import UsageError

FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# These are all that can travel, in the order in which they do.
DTYPES = (
    *FLOAT_DTYPES,
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
    torch.bool,
)


class NotFiniteError(UsageError):
    """A tensor that was to be encoded holds NaN or infinity."""

    def __init__(
        self, message: str = "a tensor that holds NaN or infinity cannot be encoded"
    ) -> None:
        super().__init__(message)


class FiniteChecks:
    """Checks numbered tensors for NaN and infinity, with one wait for their device at the end."""

    def __init__(self) -> None:
        self._ends: defaultdict[object, list[tuple[int, torch.Tensor]]] = defaultdict(list)
        """It has the least and the greatest value of each, by their device and dtype."""

    def add(self, index: int, tensor: torch.Tensor) -> None:
        """The CPU has its answer at once, and raises `NotFiniteError`."""
        if tensor.is_cpu:
            require_finite(tensor)
        elif tensor.numel():
            self._ends[tensor.device, tensor.dtype] += [(index, e) for e in torch.aminmax(tensor)]

    def first_failure(self) -> int | None:
        groups, self._ends = list(self._ends.values()), defaultdict(list)
        values = copy_to_host([torch.stack([end for _, end in each]) for each in groups])
        failures = (
            index
            for group, ends in zip(groups, values, strict=True)
            for (index, _), end in zip(group, ends.tolist(), strict=True)
            if not math.isfinite(end)
        )
        return min(failures, default=None)


def list_of(name: str, tensors: object) -> list[Any]:
    if isinstance(tensors, torch.Tensor | str | bytes) or not isinstance(tensors, Iterable):
        raise UsageError(f"{name} must be a list of tensors, not a {type(tensors).__name__}")
    return list(tensors)


def check_tensors(tensors: object) -> list[torch.Tensor]:
    checked = list_of("tensors", tensors)
    if not checked:
        raise UsageError("tensors is empty; was it a generator that had been used up?")
    for index, tensor in enumerate(checked):
        if fault := _fault_of(tensor):
            raise UsageError(f"tensor {index} {fault}")
    return checked


def storage_fault(tensor: torch.Tensor) -> str | None:
    """Says why the tensor cannot be read and written element by element, if it cannot."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested; only dense tensors can be averaged"
    if tensor.is_meta:
        return "is on the meta device, and holds no values"
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised yet; run a forward pass first"
    if not tensor.is_contiguous() and any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        return "is expanded, so the mean cannot be written to it; pass a clone"
    return None


def describe(tensors: Sequence[torch.Tensor]) -> list[tuple[str, tuple[int, ...]]]:
    return [(str(each.dtype).removeprefix("torch."), tuple(each.shape)) for each in tensors]


def is_flat_on_cpu(tensor: torch.Tensor) -> bool:
    """Tells whether its values lie in order in our memory, where they can be read and written."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # A subclass may wrap others.
        return False
    return (
        tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() > 0
    )


def is_finite(tensor: torch.Tensor) -> bool:
    # `isfinite().all()` would need a temporary. A sum is the quickest test, but it may overflow.
    if tensor.dtype != torch.float16 and math.isfinite(tensor.sum().item()):
        return True
    return not tensor.numel() or all(math.isfinite(end.item()) for end in torch.aminmax(tensor))


def require_finite(tensor: torch.Tensor) -> None:
    if not is_finite(tensor):
        raise NotFiniteError


def _fault_of(tensor: object) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}, not a torch.Tensor"
    if tensor.dtype not in FLOAT_DTYPES:
        return f"is {tensor.dtype}; only float16, bfloat16, float32 and float64 can be averaged"
    return storage_fault(tensor)
