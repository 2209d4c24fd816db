"""A pass runs in its caller's mode, and must leave no trace in the module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import torch
from torch import nn

Buffers: TypeAlias = dict[tuple[nn.Module, str], torch.Tensor]
"""It has each buffer by the module that holds it, and its name there."""


class ModuleView:
    """Lists the parts of a module once for a batch, since its owner may change it between two."""

    def __init__(self, module: nn.Module) -> None:
        self.parts = list(module.modules())
        # The public iterators take ten times as long, which shows in a small call.
        weights = (each for part in self.parts for each in part._parameters.values())  # noqa: SLF001
        self.parameters = list(dict.fromkeys(each for each in weights if each is not None))
        self.buffers: Buffers = {
            (part, name): each
            for part in self.parts
            for name, each in part._buffers.items()  # noqa: SLF001
            if each is not None
        }
        tensors = [*self.parameters, *self.buffers.values()]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        versions = [(id(each), _version_of(each)) for each in tensors]
        self.stamp = versions, [part.training for part in self.parts]
        """It changes with the module's weights, its buffers and its mode."""

    def mixes_rows(self, *, training: bool) -> bool:
        """Tells whether a batch norm would take its statistics over the batch."""
        return any(
            (training and part.training) or part.running_mean is None
            for part in self.parts
            if isinstance(part, nn.modules.batchnorm._BatchNorm)  # noqa: SLF001
        )

    @contextmanager
    def isolated(self, *, training: bool) -> Iterator[Buffers]:
        """Gives the module copies of its buffers. The dict gets them as the block leaves them."""
        copies = {each: each.clone() for each in self.buffers.values()}
        changed: Buffers = {}
        with ExitStack() as stack:
            for part in () if training else [each for each in self.parts if each.training]:
                stack.callback(setattr, part, "training", True)
                part.training = False
            for (part, name), buffer in self.buffers.items():
                stack.callback(setattr, part, name, buffer)
                setattr(part, name, copies[buffer])
            yield changed
            changed |= {(part, name): getattr(part, name) for part, name in self.buffers}

    @torch.no_grad()
    def adopt(self, changed: Buffers) -> None:
        """Keeps what a pass has made of the buffers, unless that is no longer finite."""
        for (part, name), new in changed.items():
            old = self.buffers[part, name]
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                setattr(part, name, None if new is None else new.detach())
            else:
                old.copy_(new.where(new.isfinite(), old))


@contextmanager
def counting_saved_bytes() -> Iterator[list[int]]:
    """The list gets the size of each tensor that autograd keeps, other than a weight."""
    sizes = []

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        base = tensor if tensor._base is None else tensor._base  # noqa: SLF001
        if not isinstance(base, nn.Parameter):
            sizes.append(tensor.numel() * tensor.itemsize)
        return tensor.detach(), _version_of(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        yield sizes


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Under hooks, autograd leaves this check to them."""
    tensor, version = packed
    if _version_of(tensor) != version:
        raise RuntimeError("a tensor that the gradient needs was modified by an inplace operation")
    return tensor


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version  # noqa: SLF001
