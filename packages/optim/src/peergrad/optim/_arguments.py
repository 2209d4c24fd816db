"""Checks what users pass, with errors that say what to pass instead."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from numbers import Real
from random import Random
from typing import TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from peergrad.dht import DHT
from peergrad.utils import Runtime, UsageError, require_name, require_plain_function

T = TypeVar("T")

MAX_RUN_ID_BYTES = 200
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


def require_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r:.80}")
    return value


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


def require_training_objects(optimizer: object, model: object, scheduler: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer) or hasattr(optimizer, "global_step"):
        raise UsageError(
            "the first argument must be a torch optimizer, such as "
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
    if any(len(set(group["params"])) < len(group["params"]) for group in optimizer.param_groups):
        raise UsageError("the optimizer lists a parameter twice; give it each one once")
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if scheduler is None:
        return
    if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
        raise UsageError("scheduler must be a torch LRScheduler, built on the inner optimizer")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError("ReduceLROnPlateau needs a metric at each step, so it cannot be shared")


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
