"""Checks the options that all the peers of a run must share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from peergrad.averaging import (
    BFloat16,
    Codec,
    CodecChoice,
    Float16,
    Int2,
    Int4,
    Int8,
    Lossless,
    TopK,
)
from peergrad.optim._state._description import RunIdentity
from peergrad.optim.strategy import Strategy, StrategyError
from peergrad.utils import UsageError, require_flag, require_int, require_number

# Each has a name and a version, which rises if its bytes or its rounding ever change.
_CODECS: Mapping[type, tuple[str, int]] = {
    Lossless: ("none", 1),
    Float16: ("fp16", 1),
    BFloat16: ("bf16", 1),
    Int8: ("int8", 1),
    Int4: ("int4", 1),
    Int2: ("int2", 1),
    TopK: ("topk", 1),
}


@dataclass(frozen=True)
class RunConfig:
    """These are the options that decide what each step of a run does."""

    strategy: Strategy
    max_grad_norm: float | None = None
    overlap: bool = False
    total_steps: int | None = None
    """Peers compare it through the ledger, since a run may be taken further."""

    def __post_init__(self) -> None:
        if not isinstance(self.strategy, Strategy):
            raise UsageError(
                "strategy must be, say, Synchronous(target_batch_size=4096), "
                f"not {self.strategy!r:.80}"
            )
        if not isinstance(getattr(self.strategy, "name", None), str):
            raise StrategyError(
                f"{type(self.strategy).__name__} needs a `name` for peers to compare"
            )
        if self.max_grad_norm is not None:
            norm = require_number("max_grad_norm", self.max_grad_norm)
            object.__setattr__(self, "max_grad_norm", norm)
        require_flag("overlap", self.overlap)
        if self.total_steps is not None:
            total = require_int("total_steps", self.total_steps, minimum=1, maximum=2**62)
            object.__setattr__(self, "total_steps", total)

    def identity(self, codecs: Sequence[Sequence[Codec]]) -> RunIdentity:
        """Returns what peers compare, given the strategy's codecs for each parameter."""
        return RunIdentity(
            name=self.strategy.name,
            version=self.strategy.version,
            config={
                "strategy": self._strategy_config(),
                "max_grad_norm": self.max_grad_norm,
                "overlap": self.overlap,
            },
            codecs=[" and ".join(str(_identify(each)) for each in chosen) for chosen in codecs],
            text=self._text(),
        )

    def _strategy_config(self) -> Any:
        try:
            return _as_plain(self.strategy.config())
        except Exception as error:
            cause = error if isinstance(error, UsageError) else repr(error)
            raise StrategyError(f"{type(self.strategy).__name__}.config failed: {cause}") from error

    def _text(self) -> str:
        options = [f"max_grad_norm={self.max_grad_norm}"] if self.max_grad_norm else []
        options += ["overlap=True"] if self.overlap else []
        return f"{self.strategy!r} with {' and '.join(options)}" if options else repr(self.strategy)


def _identify(codec: Codec) -> list[Any]:
    """Returns its name, version and config. A user's own is documented to go by its `repr`."""
    if (known := _CODECS.get(type(codec))) is not None:
        return [*known, dict(sorted(vars(codec).items()))]
    return [type(codec).__name__, 0, {"repr": repr(codec)}]


def _as_plain(setting: object) -> Any:
    if isinstance(setting, Codec):
        return _identify(setting)
    if isinstance(setting, CodecChoice):  # What matters is the codec that it gives each tensor.
        return "per_tensor"
    if is_dataclass(setting):
        setting = {field.name: getattr(setting, field.name) for field in fields(setting)}
    if isinstance(setting, Mapping):
        return {key: _as_plain(setting[key]) for key in sorted(setting)}
    if isinstance(setting, list | tuple):
        return list(map(_as_plain, setting))
    if isinstance(setting, bool | int | float | str | bytes | None):
        return setting
    raise UsageError(f"a setting must be plain data or codecs, not {setting!r:.80}")
