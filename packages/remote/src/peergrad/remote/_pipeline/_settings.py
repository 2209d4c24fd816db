"""A pipeline's arguments are checked once, when it is made."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Required, Self, TypeAlias, TypedDict

from torch import nn

from peergrad.averaging import CodecChoice, as_codec, name_of_codec
from peergrad.optim import Synchronous, require_path
from peergrad.remote._pipeline._limits import MAX_STAGES, MAX_TEXT_CHARACTERS, MAX_TIES
from peergrad.utils import (
    UsageError,
    require_int,
    require_name,
    require_number,
    require_plain_function,
)

Tie: TypeAlias = Mapping[int, str]
"""It has the name of one weight in each of the stages that share it."""


class PipelineOptions(TypedDict, total=False):
    """These are the keywords of both pipelines."""

    run_id: Required[str]
    stages: Required[Sequence[Callable[[], nn.Module]]]
    loss: Required[Callable[[Any, Any], Any]]
    optimizer: Required[Callable[[Any], Any]]
    strategy: Required[Synchronous]
    stage: int | None
    codec: str | CodecChoice
    tied: Sequence[Tie]
    scheduler: Callable[[Any], Any] | None
    max_grad_norm: float | None
    total_steps: int | None
    checkpoint_dir: str | os.PathLike[str] | None
    max_in_flight: int
    max_kept_bytes: int
    name: str | None


@dataclass(frozen=True, kw_only=True)
class PipelineSettings:
    """Holds the checked arguments of a pipeline."""

    run_id: str
    stages: Sequence[Callable[[], nn.Module]]
    loss: Callable[[Any, Any], Any]
    optimizer: Callable[[Any], Any]
    strategy: Synchronous
    target: int
    stage: int | None
    codec: CodecChoice
    tied: Sequence[Tie]
    scheduler: Callable[[Any], Any] | None
    max_grad_norm: float | None
    total_steps: int | None
    checkpoint_dir: Path | None
    max_in_flight: int
    max_kept_bytes: int
    name: str | None

    @classmethod
    def of(cls, options: PipelineOptions) -> Self:
        if unknown := sorted(options.keys() - PipelineOptions.__annotations__.keys()):
            raise TypeError(f"Pipeline() got an unexpected keyword argument {unknown[0]!r}")
        if missing := sorted(PipelineOptions.__required_keys__ - options.keys()):
            raise TypeError(f"Pipeline() is missing the keyword argument {missing[0]!r}")
        stages = _require_stages(options["stages"])
        require_plain_function("loss", options["loss"])
        example = "lambda module: AdamW(module.parameters())"
        _require_factory("optimizer", optimizer := options["optimizer"], example)
        if isinstance(getattr(optimizer, "func", optimizer), type):
            raise UsageError(f"optimizer gets a module and not its parameters, as in `{example}`")
        if (scheduler := options.get("scheduler")) is not None:
            _require_factory("scheduler", scheduler, "lambda optimizer: StepLR(optimizer, 100)")
        stage, norm = options.get("stage"), options.get("max_grad_norm")
        steps, folder, name = map(options.get, ["total_steps", "checkpoint_dir", "name"])
        in_flight, kept = options.get("max_in_flight", 16), options.get("max_kept_bytes", 2**30)
        return cls(
            run_id=options["run_id"],
            stages=stages,
            loss=options["loss"],
            optimizer=options["optimizer"],
            strategy=options["strategy"],
            target=_require_target(options["strategy"]),
            stage=None if stage is None else _require_stage("stage", stage, len(stages)),
            codec=as_codec(options.get("codec", "none")),
            tied=_require_ties(options.get("tied", ()), len(stages)),
            scheduler=scheduler,
            max_grad_norm=None if norm is None else require_number("max_grad_norm", norm),
            total_steps=None if steps is None else require_int("total_steps", steps, minimum=1),
            checkpoint_dir=None if folder is None else require_path(folder, "checkpoint_dir"),
            max_in_flight=require_int("max_in_flight", in_flight, minimum=1),
            max_kept_bytes=require_int("max_kept_bytes", kept, minimum=0),
            name=None if name is None else require_name("name", name),
        )

    def describe(self) -> dict[str, str]:
        """Returns what all the peers of a run must have in common, in the words of an error."""
        shared = {
            "the number of stages": str(len(self.stages)),
            **{f"stage {index}": _name_of(each) for index, each in enumerate(self.stages)},
            "target_batch_size": str(self.target),
            "the strategy's codec": name_of_codec(as_codec(self.strategy.codec)),
            "codec": name_of_codec(self.codec),
            "max_grad_norm": str(self.max_grad_norm),
            "the number of tied weights": str(len(self.tied)),
            **{f"tied[{index}]": str(each) for index, each in enumerate(self.tied)},
        }
        return {key: text[:MAX_TEXT_CHARACTERS] for key, text in shared.items()}


def _require_stages(stages: object) -> list[Callable[[], nn.Module]]:
    if not isinstance(stages, list | tuple):
        raise UsageError(f"stages must be a list of functions, not {type(stages).__name__}")
    if not 2 <= len(stages) <= MAX_STAGES:
        raise UsageError(f"a pipeline has 2 to {MAX_STAGES} stages, not {len(stages)}")
    for index, each in enumerate(stages):
        _require_factory(f"stage {index}", each, "lambda: nn.Linear(8, 8)")
    return list(stages)


def _require_factory(name: str, given: object, example: str) -> None:
    if isinstance(given, nn.Module) or not callable(given):
        raise UsageError(
            f"{name} must be a function that builds it, such as `{example}`, and not a "
            f"{type(given).__name__}, since a peer builds only the stage that it holds"
        )


def _require_target(strategy: object) -> int:
    if not isinstance(strategy, Synchronous) or not isinstance(strategy.target_batch_size, int):
        raise UsageError(
            "a pipeline's strategy must be Synchronous(target_batch_size=n), with a number for n, "
            f"not {strategy!r:.80}"
        )
    return strategy.target_batch_size


def _require_stage(name: str, stage: object, count: int) -> int:
    return require_int(name, stage, minimum=-count, maximum=count - 1) % count


def _require_ties(tied: object, count: int) -> list[Tie]:
    example = 'tied=[{0: "embedding.weight", -1: "head.weight"}]'
    if not isinstance(tied, list | tuple) or not all(isinstance(each, Mapping) for each in tied):
        raise UsageError(f"tied must be a list of names by stage, as in {example}")
    if len(tied) > MAX_TIES:
        raise UsageError(f"a pipeline ties at most {MAX_TIES} weights, not {len(tied):,}")
    ties: list[Tie] = []
    for given in tied:
        tie = {_require_stage("a stage in tied", at, count): name for at, name in given.items()}
        if len(tie) < max(len(given), 2) or not all(isinstance(e, str) for e in tie.values()):
            raise UsageError(f"a tied weight needs one name in each of two stages, as in {example}")
        ties.append(dict(sorted(tie.items())))
    return ties


def _name_of(factory: object) -> str:
    """Any argument but a number may differ between machines, as a path does."""
    if isinstance(factory, partial):
        numbers = [str(each) for each in factory.args if isinstance(each, int)]
        return f"{_name_of(factory.func)}({', '.join(numbers)})"
    return getattr(factory, "__name__", type(factory).__name__)
