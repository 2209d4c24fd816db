"""Checks what users pass, with errors that say what to pass instead."""

import inspect
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from random import Random
from typing import Any, TypeAlias, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from peergrad.dht import DHT
from peergrad.utils import Runtime, UsageError, require_name, require_plain_function

T = TypeVar("T")
Optimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
Schedule: TypeAlias = LRScheduler | Sequence[LRScheduler | None] | None
SharedObjects: TypeAlias = Mapping[str, Any] | None
Folder: TypeAlias = str | os.PathLike[str] | None

MAX_RUN_ID_BYTES = 200
CLOSE_SECONDS = 60.0
# Their optimizers are wrappers, whose `step()` follows the framework's own loop.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def require_run_id(run_id: str) -> str:
    if len(require_name("run_id", run_id).encode()) > MAX_RUN_ID_BYTES:
        raise UsageError(f"run_id must be at most {MAX_RUN_ID_BYTES} bytes long")
    return run_id


def random_of(dht: object) -> Random:
    """Returns the node's generator. A rank other than the first has no node, and gets a new one."""
    return (dht.core.node.runtime if isinstance(dht, DHT) else Runtime()).random


def require_values(values: Mapping[str, object]) -> dict[str, float]:
    """Checks the values for `publish`. A NaN is let through, since that is worth seeing."""
    checked = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if not isinstance(value, Real):
            raise UsageError(f"{name} must be a number or a tensor of one, not {value!r:.80}")
        try:
            checked[require_name("a value's name", name)] = float(value)
        except OverflowError:
            raise UsageError(f"{name} is too large for a float") from None
    return checked


def bind_on_step(on_step: Callable[[T], object] | None, peer: T) -> Callable[[], object] | None:
    """It holds the peer weakly, since dropping the last reference to that must close it."""
    require_plain_function("on_step", on_step, allow_none=True)
    if on_step is None:
        return None
    try:
        inspect.signature(on_step).bind(peer)
    except TypeError:
        raise UsageError("on_step must take one argument, which is the optimizer") from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    reference = weakref.ref(peer)
    return lambda: (alive := reference()) is not None and on_step(alive)


def require_optimizers(given: Optimizers) -> list[torch.optim.Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) and given else [given]
    return list(map(_require_optimizer, optimizers))


def require_own_parameters(
    optimizers: Sequence[torch.optim.Optimizer], in_model: Mapping[str, torch.Tensor]
) -> None:
    owners: dict[torch.Tensor, int] = {}
    for number, optimizer in enumerate(optimizers, start=1):
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if (first := owners.get(parameter)) == number:
                raise UsageError("the optimizer lists a parameter twice; give it each one once")
            if first is not None:
                unnamed = f"a parameter of {list(parameter.shape)}"
                name = next((n for n, each in in_model.items() if each is parameter), unnamed)
                raise UsageError(
                    f"{name} is in optimizer {first}, {type(optimizers[first - 1]).__name__}, and "
                    f"in optimizer {number}, {type(optimizer).__name__}; give it to only one"
                )
            owners[parameter] = number


def require_schedulers(
    given: Schedule, optimizers: Sequence[torch.optim.Optimizer]
) -> list[LRScheduler]:
    listed = given if isinstance(given, list | tuple) else [given]
    schedulers: list[LRScheduler] = []
    for each in (each for each in listed if each is not None):
        if not isinstance(each, LRScheduler) or each.optimizer not in optimizers:
            raise UsageError("scheduler must be a torch LRScheduler, built on the inner optimizer")
        if each in schedulers:
            raise UsageError("a scheduler is listed twice; build one for each optimizer")
        schedulers.append(each)
    return schedulers


def require_shared_state(objects: SharedObjects) -> Mapping[str, Any]:
    if not isinstance(objects, Mapping | None):
        raise UsageError(f'shared_state must be a dict such as {{"ema": ema}}, not {objects!r:.80}')
    for name, each in (objects or {}).items():
        require_name("a key of shared_state", name)
        if not all(callable(getattr(each, n, None)) for n in ("state_dict", "load_state_dict")):
            raise UsageError(
                f"shared_state[{name!r}] must have state_dict() and load_state_dict(), which "
                f"{type(each).__name__} lacks"
            )
    return objects or {}


def require_model(model: torch.nn.Module | None) -> torch.nn.Module | None:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return model


def _require_optimizer(optimizer: object) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer) or hasattr(optimizer, "global_step"):
        raise UsageError(
            "the first argument must be a torch optimizer or a list of them, such as "
            f"torch.optim.AdamW(model.parameters()), not {type(optimizer).__name__}"
        )
    if any(kind.__module__.partition(".")[0] in _FRAMEWORKS for kind in type(optimizer).__mro__):
        raise UsageError(
            f"{type(optimizer).__name__} may skip or rescale a step on one peer alone; wrap the "
            "plain torch optimizer first, and then give the peergrad Optimizer to the framework, "
            "as in accelerator.prepare(opt)"
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is inspect.Parameter.empty
    if needs_closure or isinstance(optimizer, torch.optim.SparseAdam):
        raise UsageError(f"{type(optimizer).__name__} cannot step from dense gradients alone")
    return optimizer


def require_weight(name: str, weight: torch.Tensor, *, is_wrapper: bool) -> None:
    if weight.is_meta or torch.nn.parameter.is_lazy(weight):
        raise UsageError(f"{name} has no values yet; initialise the model first")
    if is_wrapper or weight.is_quantized:
        raise UsageError(
            f"{name} is quantised, or wraps other tensors, so it can be neither sent nor saved; "
            "pass as `model` only the part without such weights, or pass none"
        )
    if weight.layout != torch.strided:
        raise UsageError(f"{name} is sparse; make it dense, or a buffer with persistent=False")
    dimensions = zip(weight.stride(), weight.shape, strict=True)
    if weight.numel() and any(stride == 0 and size > 1 for stride, size in dimensions):
        raise UsageError(
            f"{name} is expanded, so it cannot be loaded; clone it, or give it persistent=False"
        )
