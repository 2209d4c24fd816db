"""A pass runs in its caller's mode, and must leave no trace in the module."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

Buffers: TypeAlias = dict[tuple[nn.Module, str], torch.Tensor]
"""It has each buffer by the module that holds it, and its name there."""


class Stamp(NamedTuple):
    """It changes with a module's weights, its persistent buffers and its mode."""

    parameters: list[tuple[int, int]]
    buffers: set[tuple[int, int]]
    modes: list[bool]

    def continues(self, earlier: "Stamp") -> bool:
        """A pass may add a buffer, such as a mask that it caches."""
        is_same = (self.parameters, self.modes) == (earlier.parameters, earlier.modes)
        return is_same and self.buffers >= earlier.buffers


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
        self.stamp = Stamp(
            [(id(each), _version_of(each)) for each in self.parameters],
            {(id(e), _version_of(e)) for key, e in self.buffers.items() if _is_persistent(*key)},
            [part.training for part in self.parts],
        )

    def constants(self) -> list[torch.Tensor]:
        """Returns the tensors that the module's `state_dict()` leaves out."""
        attributes = (each for part in self.parts for each in vars(part).values())
        return [each for key, each in self.buffers.items() if not _is_persistent(*key)] + [
            each for each in attributes if isinstance(each, torch.Tensor)
        ]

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
                stack.callback(_restore, part, name, buffer, copies[buffer])
                part._buffers[name] = copies[buffer]  # noqa: SLF001
            yield changed
            changed |= {key: getattr(*key) for key in self.buffers if _is_persistent(*key)}

    @torch.no_grad()
    def adopt(self, changed: Buffers) -> None:
        """Keeps what a pass has made of the buffers, unless that is no longer finite."""
        for (part, name), new in changed.items():
            old = self.buffers[part, name]
            is_writable = old.layout == torch.strided and 0 not in old.stride()
            if new is None or not is_writable or (new.shape, new.dtype) != (old.shape, old.dtype):
                setattr(part, name, None if new is None else new.detach())
            else:
                old.copy_(new.where(new.isfinite(), old))


class HeldTensors:
    """Counts the memory that a graph keeps alive, apart from the weights."""

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """They are weak, since the graph refers to this object, and they refer to the graph."""
        self.nbytes = 0

    def counting_saved(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for base in map(base_of, tensors):
            if id(base) not in self._seen and not isinstance(base, nn.Parameter):
                self._seen[id(base)] = base
                self.nbytes += base.numel() * base.itemsize

    def _pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        self.add([tensor])
        return tensor.detach(), _version_of(tensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view keeps all of this alive."""
    return tensor if tensor._base is None else tensor._base  # noqa: SLF001


def _is_persistent(part: nn.Module, name: str) -> bool:
    return name not in part._non_persistent_buffers_set  # noqa: SLF001


def _restore(part: nn.Module, name: str, buffer: torch.Tensor, copy: torch.Tensor) -> None:
    """A cache that the pass has replaced stays, since a plain attribute may note its size."""
    if _is_persistent(part, name) or getattr(part, name) is copy:
        part._buffers[name] = buffer  # noqa: SLF001


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Under hooks, autograd leaves this check to them."""
    tensor, version = packed
    if _version_of(tensor) != version:
        raise RuntimeError("a tensor that the gradient needs was modified by an inplace operation")
    return tensor


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version  # noqa: SLF001
