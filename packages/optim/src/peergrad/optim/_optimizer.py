"""The `torch.optim.Optimizer` that users hold: a thin, blocking driver of `Trainer`."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch.optim.lr_scheduler import LRScheduler

from peergrad.averaging import RoundResult
from peergrad.dht import DHT
from peergrad.optim._checkpoint import from_checkpoint, to_checkpoint
from peergrad.optim._replica import Replica
from peergrad.optim._strategy import Strategy
from peergrad.optim._trainer import Trainer, Update
from peergrad.utils import ClosedError, UsageError, require_int, wait_interruptibly

logger = logging.getLogger("peergrad.optim")


class Optimizer(torch.optim.Optimizer):
    """Wraps a torch optimizer, so that all the peers of a run train one model together.

    If the run is already under way, the constructor loads its weights and optimizer state. After
    that they change only inside `step` and `load_state_dict`.

    Args:
        optimizer: The inner optimizer. Its `param_groups` and `state` are this one's too.
        dht: Where the peers find each other.
        run_id: What the peers of a run have in common.
        strategy: What to average and when, such as `Synchronous(target_batch_size=4096)`.
        batch_size: The number of samples behind each `step`, unless it is given there.
        model: With it, a joining peer also gets the buffers and the frozen parameters.
        scheduler: A scheduler of the inner optimizer. It is stepped once a global step.
        min_peers: A step waits until this many peers, counting this one, take part.
        max_grad_norm: Clips the averaged gradient to this norm, as `clip_grad_norm_` would.
    """

    # `GradScaler.step` then calls `step` for every batch, with `grad_scale` and `found_inf` set on
    # this object. Skipping the call would keep a peer out of the rounds while its scale settles.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        dht: DHT,
        *,
        run_id: str,
        strategy: Strategy,
        batch_size: int | None = None,
        model: torch.nn.Module | None = None,
        scheduler: LRScheduler | None = None,
        min_peers: int = 1,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a DHT, not {type(dht).__name__}")
        self._batch_size = _check_batch_size(batch_size)
        self._node = dht.node
        self._replica = Replica(optimizer, model, scheduler)
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._trainer = Trainer(
            self._replica,
            dht.core,
            run_id=run_id,
            strategy=strategy,
            min_peers=min_peers,
            max_grad_norm=max_grad_norm,
        )
        self._warned_of_scheduler = False
        self._update: Future[Update | None] | None = None
        self._close_core = self._node.adopt(self._trainer, owner=self)
        try:
            self._apply(self._node.run(self._trainer.arrive()))
        except BaseException:
            self.close()
            raise

    @property
    def global_step(self) -> int:
        """The number of steps that the swarm has taken, as far as this peer's weights go."""
        return self._trainer.history.step

    @property
    def last_round(self) -> RoundResult | None:
        """The round behind the latest step, whose weights are sample counts.

        It is None before the first step, and if the state was loaded and not stepped to.
        """
        return self._trainer.last_round

    def step(
        self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None
    ) -> Any:
        """Counts the current gradients as a mean over `batch_size` samples.

        Most calls return at once. When the swarm has enough samples, this one waits for the round
        and takes the global step. If the swarm has moved on without us, it loads the swarm's state
        and drops our samples. After Ctrl-C the round goes on, and the next call finishes it in
        place of counting its own batch.
        """
        try:
            return self._step(closure, _check_batch_size(batch_size) or self._batch_size)
        except BaseException:
            # `GradScaler` removes these only if the call returns, and would build on a stale scale.
            for name in "grad_scale", "found_inf":
                vars(self).pop(name, None)
            raise

    def state_dict(self) -> dict[str, Any]:
        """The weights, the inner optimizer, the scheduler and the history of the latest step.

        As in torch, it shares its tensors with them. It loads with `weights_only=True`.
        """
        if self._trainer.is_torn:
            logger.warning(
                "the last step was cut short, so this state is part of the way through it"
            )
        return to_checkpoint(self._trainer.history, self._replica.state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes back to a saved step, weights included. One that does not fit changes nothing.

        The history with the most samples wins, so peers that are behind it follow this one. To go
        back from a later step while its peers are alive, use a new `run_id`.
        """
        history, state = from_checkpoint(state_dict)
        self._replica.check_fits(state, "the checkpoint")
        if self._update is not None:  # Left over from Ctrl-C, and of no use now.
            self._update.cancel()
            self._update = None
            self._node.run(self._trainer.wait_until_idle())
        self._apply(self._trainer.snapshot_of(history, state))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_trainer"):
            raise UsageError(
                "parameters cannot be added to a run; give them to the inner optimizer first"
            )
        super().add_param_group(param_group)

    def close(self) -> None:
        """Leaves the run. The model keeps the weights of `global_step`."""
        self._close_core()

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("a peer cannot be copied or pickled; save its state_dict() instead")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, closure: Callable[[], Any] | None, samples: int | None) -> Any:
        if samples is None:
            raise UsageError("batch_size is not known; pass it to Optimizer() or to step()")
        if self._trainer.closed:
            raise ClosedError("the Optimizer is closed")
        if hasattr(self.step, "_wrapped_by_lr_sched") and not self._warned_of_scheduler:
            self._warned_of_scheduler = True
            logger.warning(
                "a scheduler on this Optimizer would follow our own batches, which differ between "
                "peers; build it on the inner optimizer, and pass it as `scheduler=`"
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._update is None and any(each.grad is not None for each in self._replica.parameters):
            if getattr(self, "found_inf", False):
                self._trainer.drop_batch()
            else:
                scale = getattr(self, "grad_scale", None)
                self._trainer.add_batch(samples, 1.0 if scale is None else float(scale))
            if self._trainer.is_due():
                self._update = self._node.submit(self._trainer.next_update())
        self._finish_update()
        return loss

    def _finish_update(self) -> None:
        if self._update is not None:
            wait_interruptibly(self._update)  # Ctrl-C during this wait leaves the update pending.
            update, self._update = self._update, None
            self._apply(update.result())

    def _apply(self, update: Update | None) -> None:
        self._trainer.apply(update)
        # Loading a state gives the inner optimizer new containers.
        inner = self._replica.optimizer
        self.param_groups, self.state = inner.param_groups, inner.state


def _check_batch_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else require_int("batch_size", batch_size, minimum=1)
