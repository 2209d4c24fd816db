"""Defines the `Optimizer` that a framework's loop drives, for both adapters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from peergrad.dht import DHT
from peergrad.optim._api._optimizer import Optimizer, port_of
from peergrad.optim._arguments import CLOSE_SECONDS, Folder, Optimizers, Schedule, SharedObjects
from peergrad.optim._ledger._intervals import Intervals
from peergrad.optim.strategy import Strategy
from peergrad.utils import UsageError, require_flag, require_int


@dataclass(frozen=True, kw_only=True)
class PeerOptions:
    """A framework has no settings for these arguments of `Optimizer` and its `state_dict`."""

    dht: DHT | None
    run_id: str
    strategy: Strategy
    name: str | None
    checkpoint_dir: Folder
    shared_state: SharedObjects
    begins_run: bool
    min_peers: int
    overlap: bool
    offload: bool
    verbose: bool
    on_step: Callable[[Optimizer], object] | None
    save_frozen: bool | None

    def __post_init__(self) -> None:
        if self.save_frozen is not None:  # The first checkpoint may be hours away.
            require_flag("save_frozen", self.save_frozen)


class PeerOptimizer(Optimizer):
    """It counts the samples behind each `step()` itself, since frameworks pass no batch size."""

    def __init__(
        self,
        optimizer: Optimizers,
        options: PeerOptions,
        *,
        model: torch.nn.Module,
        scheduler: Schedule,
        max_grad_norm: float | None,
        max_steps: int,
        world_size: int,
        checkpoint: object = None,
    ) -> None:
        """`checkpoint` is the state that the framework is resuming from, on the first rank."""
        arguments = dict(vars(options))
        self._checkpoint = checkpoint
        self._save_frozen: bool | None = arguments.pop("save_frozen")
        super().__init__(
            optimizer,
            **arguments,
            total_steps=max_steps,
            model=model,
            scheduler=scheduler,
            max_grad_norm=max_grad_norm if max_grad_norm and max_grad_norm > 0 else None,
            process_group=torch.distributed.group.WORLD if world_size > 1 else None,
        )
        self._internals = port_of(self)
        self._has_left = False
        self._sizes: list[int] = []
        """The parameters hold the gradients of batches of these sizes."""
        self._divisor: int | None = None

    @property
    def schedule_step(self) -> int:
        """The shared schedule has had this many inner steps. Frameworks count in those."""
        return self._internals.scheduler_steps

    @property
    def has_left(self) -> bool:
        return self._has_left

    def claim(self, positions: Intervals) -> None:
        """Has the next `step()` count these, which the swarm has dealt for the present batch."""
        self._internals.add_batch(0, positions)

    def before_backward(self, samples: int, *, divisor: int | None) -> None:
        """`divisor` is what the framework divides each batch's mean loss by, whatever its size.

        That overweights a short batch, so the sum is kept in units of the latest batch's size.
        With None, the framework's sum is the true mean already.
        """
        samples = require_int("the result of count_samples()", samples, minimum=1)
        if self._sizes and divisor is not None:
            self._scale_gradients(self._sizes[-1] / samples)
        self._sizes.append(samples)
        self._divisor = divisor

    def step(
        self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None
    ) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        sizes, self._sizes = self._sizes, []
        if sizes and self._divisor is not None:
            self._scale_gradients(self._divisor * sizes[-1] / sum(sizes))
        # With no batch there are no gradients, so nothing is counted, but we keep up with the run.
        super().step(batch_size=batch_size or sum(sizes) or 1)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._sizes = []
        super().zero_grad(set_to_none)

    def agreed_state_dict_of(self, model: torch.nn.Module) -> dict[str, Any]:
        return self._internals.agreed_model.state_dict_of(model)

    def exporting(self, *, only_evaluates: bool = False) -> AbstractContextManager[None]:
        """Holds the agreed weights, until `close()`. After it the script may load another model.

        An edit is no reason to stop an evaluation, which may well be of an EMA's weights.
        """
        if self._has_left:
            return nullcontext()
        return self._holding_agreed_weights(allow_edits=only_evaluates)

    def close(self, *, timeout: float = CLOSE_SECONDS) -> None:
        """However training has ended, the agreed model is the one that the script will export."""
        has_left_before, self._has_left = self._has_left, True
        super().close(timeout=timeout)
        if not has_left_before:
            self._internals.agreed_model.keep(over_local_steps=True)

    def _arrive(self) -> None:
        if self._save_frozen is not None:
            self._local.checkpoints.saves_frozen = self._save_frozen
        checkpoint, self._checkpoint = self._checkpoint, None
        self._rank.arrive(checkpoint)

    @torch.no_grad()
    def _scale_gradients(self, factor: float) -> None:
        for group in self.param_groups if factor != 1 else ():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


def require_max_steps(max_steps: int) -> None:
    if max_steps <= 0:
        raise UsageError(
            "set max_steps, which counts the swarm's steps; epochs cannot say how long a run is, "
            "since each peer goes through its data at its own pace"
        )


def count_rows(batch: object) -> int:
    for tensor in _tensors_in(batch):
        return len(tensor)
    raise UsageError(
        f"a batch of type {type(batch).__name__} holds no tensor whose rows could be counted; "
        "override count_samples(batch)"
    )


def _tensors_in(batch: object) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor) and batch.dim():
        yield batch
    elif isinstance(batch, Mapping | Sequence) and not isinstance(batch, str | bytes):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(part)
