"""Defines and checks what a server is made with."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypedDict

import torch
from torch import nn

from peergrad.averaging import CodecChoice, as_codec, name_of_codec
from peergrad.optim import Optimizer
from peergrad.utils import UsageError, require_int, require_name, require_number

MAX_MODULES = 4096


class ServerOptions(TypedDict, total=False):
    """These are the keywords of `ModuleServer`."""

    batch_dim: int | Mapping[str, int] | None
    max_batch_size: int
    max_bytes: int
    max_kept_bytes: int
    max_grad_norm: float | None
    codecs: Iterable[CodecChoice]
    checkpoint_dir: str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Holds the options once they are checked, with the defaults in their places."""

    batch_dims: Mapping[str, int]
    max_batch_size: int
    max_bytes: int
    max_kept_bytes: int
    max_grad_norm: float | None
    codecs: Mapping[str, CodecChoice]
    checkpoint_dir: Path | None

    @classmethod
    def of(cls, options: ServerOptions, names: Iterable[str], *, trains: bool) -> Self:
        if unknown := options.keys() - ServerOptions.__optional_keys__:
            raise TypeError(f"ModuleServer got an unexpected keyword argument {min(unknown)!r}")
        norm, folder = options.get("max_grad_norm"), options.get("checkpoint_dir")
        if not trains and (norm is not None or folder is not None):
            name = "checkpoint_dir" if norm is None else "max_grad_norm"
            raise UsageError(f"{name} needs an optimizer, since the modules are frozen without one")
        if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise UsageError(f"checkpoint_dir must name a folder, not {folder!r:.80}")
        if isinstance(codecs := options.get("codecs", ()), str) or not isinstance(codecs, Iterable):
            raise UsageError(f"codecs must be a list of codecs, not {codecs!r:.80}")
        return cls(
            batch_dims=_batch_dims(options.get("batch_dim"), list(names)),
            max_batch_size=require_int(
                "max_batch_size", options.get("max_batch_size", 512), minimum=1
            ),
            max_bytes=require_int("max_bytes", options.get("max_bytes", 2**30), minimum=1),
            max_kept_bytes=require_int(
                "max_kept_bytes", options.get("max_kept_bytes", 2**30), minimum=0
            ),
            max_grad_norm=None if norm is None else require_number("max_grad_norm", norm),
            codecs={name_of_codec(each): each for each in map(as_codec, codecs)},
            checkpoint_dir=None if folder is None else Path(os.path.expanduser(folder)).absolute(),
        )


def require_modules(modules: object) -> dict[str, nn.Module]:
    if not isinstance(modules, Mapping | nn.ModuleDict):
        kind = type(modules).__name__
        raise UsageError(f'modules must be a dict, as in {{"name": module}}, not a {kind}')
    require_int("the number of modules", len(modules), minimum=1, maximum=MAX_MODULES)
    for name, module in modules.items():
        require_name("a module's name", name)
        if not isinstance(module, nn.Module):
            raise UsageError(f"{name!r} must be an nn.Module, not a {type(module).__name__}")
        tensors = (*module.parameters(), *module.buffers())
        if any(nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
            raise UsageError(f"{name!r} has weights with no values yet; load them, or run it once")
    return dict(modules.items())


def require_optimizer(optimizer: object) -> torch.optim.Optimizer:
    if isinstance(optimizer, Optimizer):
        raise UsageError("a server steps by itself, so give it the plain optimizer")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer must be a torch optimizer or None, not {optimizer!r:.80}")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(f"{type(optimizer).__name__} needs a closure, which a server cannot give")
    return optimizer


def _batch_dims(given: object, names: list[str]) -> dict[str, int]:
    if given is None:
        return {}
    dims = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if unknown := [name for name in dims if name not in names]:
        raise UsageError(f"batch_dim names {unknown[0]!r:.80}, which is none of the modules")
    return {name: require_int("batch_dim", dim, minimum=0) for name, dim in dims.items()}
