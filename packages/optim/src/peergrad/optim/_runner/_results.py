"""Checks what a strategy returns. Each message goes on from the name of the method."""

import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch

from peergrad.averaging import Codec
from peergrad.optim._state._portable import is_subclass, local_values
from peergrad.optim.strategy import ModelUpdate, ParameterInfo, RoundPlan, StepSpec, TensorSpec
from peergrad.utils import UsageError, map_leaves, serialize

T = TypeVar("T")

MAX_REPORT_BYTES = 4 * 2**10


class BadResultError(Exception):
    """`StrategyRunner.blaming` makes a `StrategyError` of it."""


def require_type(result: object, kind: type[T], verb: str = "returns") -> T:
    if not isinstance(result, kind):
        raise BadResultError(f"{verb} {result!r:.80}, not of type {kind.__name__}")
    return result


def require_plan(result: object, step: StepSpec, parameters: int) -> RoundPlan:
    plan = require_type(result, RoundPlan)
    for each in plan.parameters, plan.tensors, plan.earlier, *plan.earlier:
        require_type(each, Sequence, "plans")  # type: ignore[type-abstract]
    if odd := [i for i in plan.parameters if type(i) is not int] or (
        set(plan.parameters) - set(step.trainable)
    ):
        raise BadResultError(f"plans parameter {next(iter(odd))!r:.80}, which is not trainable")
    if len(set(plan.parameters)) < len(plan.parameters):
        raise BadResultError("plans a parameter twice")
    for spec in (each for specs in [*plan.earlier, plan.tensors] for each in specs):
        _require_spec(require_type(spec, TensorSpec, "plans"), parameters)
    if any(spec.error_feedback for specs in plan.earlier for spec in specs):
        raise BadResultError("plans error feedback, which only the last collective can have")
    if not (isinstance(plan.error_decay, Real) and 0 <= float(plan.error_decay) <= 1):
        raise BadResultError(f"plans an error_decay of {plan.error_decay!r:.80}, not of 0 to 1")
    return plan


def require_update(result: object, moments: int) -> ModelUpdate:
    """Its tensors are checked as they are taken."""
    update = require_type(result, ModelUpdate)
    if not (isinstance(factor := update.lr_factor, int | float) and 0 <= factor < math.inf):
        raise BadResultError(f"returns an lr_factor of {factor!r:.80}")
    if type(steps := update.scheduler_steps) is not int or steps < 0:
        raise BadResultError(f"returns {steps!r:.80} for scheduler_steps")
    if len(update.moments) != moments:
        raise BadResultError(f"returns {len(update.moments)} moments, not {moments}")
    return update


def checked_updates(
    pairs: Iterable[Any], plan: RoundPlan, parameters: Sequence[ParameterInfo]
) -> Iterator[tuple[int, torch.Tensor]]:
    left = set(plan.parameters)
    for pair in pairs:
        match pair:
            case (int(index), tensor) if index in left:
                left.remove(index)
                yield index, require_like(tensor, parameters[index], "an update")
                del tensor, pair  # Or it would stay while the next is made.
            case (int(index), _):
                raise BadResultError(f"returns a second or unplanned update for parameter {index}")
            case _:
                raise BadResultError(
                    f"returns tensors that hold {type(pair).__name__} values; give pairs of a "
                    "parameter's index and its update, as a dict's items() does"
                )
    if left:
        raise BadResultError(f"returns no update for {parameters[min(left)].name}")


def require_like(given: object, parameter: ParameterInfo, what: str) -> torch.Tensor:
    tensor = require_type(given, torch.Tensor, f"returns, as {what} for {parameter.name},")
    if tensor.shape != parameter.shape or not tensor.is_floating_point() or tensor.is_sparse:
        raise BadResultError(
            f"returns {what} for {parameter.name} that is {form_of(tensor)}, "
            f"not {form_of(parameter)}"
        )
    return tensor


def require_state(result: object) -> dict[str, Any]:
    state = require_type(result, dict)
    for path, kind in local_values(state):
        raise BadResultError(f"returns a {kind} in state{path}; keep only tensors and plain data")
    leaves: list[object] = []
    map_leaves(state, leaves.append)
    if any(isinstance(each, torch.dtype) or is_subclass(each) for each in leaves):
        raise BadResultError("returns a dtype or a subclass; keep only tensors and plain data")
    return state


def require_report(report: T) -> T:
    try:
        size = len(serialize(report))
    except UsageError as error:
        raise BadResultError(f"returns more than plain data: {error}") from None
    if size > MAX_REPORT_BYTES:
        raise BadResultError(f"returns {size:,} bytes, and the limit is {MAX_REPORT_BYTES:,}")
    return report


def form_of(thing: torch.Tensor | TensorSpec | ParameterInfo) -> str:
    return f"{'sparse ' * getattr(thing, 'is_sparse', False)}{thing.dtype} {list(thing.shape)}"


def _require_spec(spec: TensorSpec, parameters: int) -> None:
    if not (isinstance(spec.shape, tuple) and all(type(n) is int and n >= 0 for n in spec.shape)):
        raise BadResultError(f"plans a shape of {spec.shape!r:.80}, not a tuple of sizes")
    if not (isinstance(spec.dtype, torch.dtype) and spec.dtype.is_floating_point):
        raise BadResultError(f"plans {spec.dtype!r:.80}, but a mean needs a floating-point type")
    require_type(spec.codec, Codec, "plans, as a codec,")  # type: ignore[type-abstract]
    if spec.like is not None and spec.like not in range(parameters):
        raise BadResultError(f"plans a tensor like parameter {spec.like!r:.80}, which is unknown")
