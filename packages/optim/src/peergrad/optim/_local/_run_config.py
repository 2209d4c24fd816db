"""The checked options that all the peers of a run must share."""

from dataclasses import dataclass

from peergrad.optim._arguments import normalize, require_flag
from peergrad.optim._strategy._algorithm import Strategy
from peergrad.utils import UsageError, require_number


@dataclass(frozen=True)
class RunConfig:
    strategy: Strategy
    max_grad_norm: float | None = None
    overlap: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.strategy, Strategy):
            raise UsageError(
                "strategy must be, say, Synchronous(target_batch_size=4096), "
                f"not {self.strategy!r:.80}"
            )
        if self.max_grad_norm is not None:
            normalize(self, max_grad_norm=require_number("max_grad_norm", self.max_grad_norm))
        require_flag("overlap", self.overlap)

    def __str__(self) -> str:
        """Peers compare it, and a mismatch shows it."""
        options = [f"max_grad_norm={self.max_grad_norm}"] if self.max_grad_norm else []
        options += ["overlap=True"] if self.overlap else []
        return f"{self.strategy!r} with {' and '.join(options)}" if options else repr(self.strategy)
