"""Makes `torch.optim.Muon` usable on a CPU that has no instructions for bfloat16."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Muon(torch.optim.Muon):
    """It steps as torch's does, up to the order of its sums, and there many times faster."""

    def step(self, closure: Any = None) -> Any:
        with _ProductsInFloat32():
            return super().step(closure)  # type: ignore[no-untyped-call]


class _ProductsInFloat32(TorchFunctionMode):
    """A kernel for bfloat16 also sums in float32, and rounds once."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func not in (torch.Tensor.matmul, torch.addmm):
            return func(*args, **kwargs or {})
        return func(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
