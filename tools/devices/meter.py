"""Counts what crosses between the host and any device, by watching torch's operations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class BusMeter(TorchDispatchMode):
    """It sees only the thread that enters it, which in a simulation does all the work."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.to_host = self.to_device = 0
        self.blocking = 0
        """So many of those bytes were in copies that made the host wait."""

    def __torch_dispatch__(
        self,
        op: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op is aten.copy_.default:
            self._count(args[0], args[1], any(args[2:]) or kwargs.get("non_blocking", False))
        elif op is aten._to_copy.default:
            self._count(result, args[0], kwargs.get("non_blocking", False))
        elif op is aten._local_scalar_dense.default and not args[0].is_cpu:
            self.to_host += args[0].itemsize
            self.blocking += args[0].itemsize
        return result

    def _count(self, target: torch.Tensor, source: object, is_queued: bool) -> None:
        if isinstance(source, torch.Tensor) and source.is_cpu != target.is_cpu:
            self.to_host += target.nbytes * target.is_cpu
            self.to_device += target.nbytes * source.is_cpu
            self.blocking += target.nbytes * (not is_queued)
