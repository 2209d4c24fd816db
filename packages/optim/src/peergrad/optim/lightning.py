"""Makes a Lightning `Trainer` a peer. It needs `peergrad-optim[lightning]`."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from peergrad.dht import DHT
from peergrad.optim._api._optimizer import Optimizer
from peergrad.optim._arguments import Folder, SharedObjects
from peergrad.optim._frameworks._manual import ManualSteps
from peergrad.optim._frameworks._optimizer import (
    PeerOptimizer,
    PeerOptions,
    count_rows,
    require_max_steps,
)
from peergrad.optim._frameworks._ordering._dealt import FrameworkDeal
from peergrad.optim._frameworks._ordering._loaders import PeerOrder
from peergrad.optim.strategy import Strategy
from peergrad.utils import UsageError, require_flag, until_ctrl_c

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
    from lightning.pytorch.utilities.model_helpers import is_overridden
except ImportError as error:
    raise ImportError(
        "peergrad.optim.lightning needs lightning; "
        f"pip install 'peergrad-optim[lightning]' ({error})"
    ) from error

__all__ = ["PeerCallback"]


class PeerCallback(Callback):
    """With it, `fit()` joins a run, and returns when the swarm has had `max_steps`.

    `trainer.global_step` is the swarm's step, so logging and checkpoints follow that too. The
    optimizer, the scheduler and `gradient_clip_val` come from the module and the trainer as usual.
    With several optimizers, the module steps each by hand, as Lightning requires.

    The swarm deals the training data out, or else each peer takes an order of its own, unless
    `keep_order` is set. A callback that stops training at an evaluation ends the run for all.

    The other arguments are those of `Optimizer` and of its `state_dict`.
    """

    def __init__(
        self,
        dht: DHT | None,
        *,
        run_id: str,
        strategy: Strategy,
        name: str | None = None,
        checkpoint_dir: Folder = None,
        shared_state: SharedObjects = None,
        begins_run: bool = True,
        min_peers: int = 1,
        overlap: bool = False,
        offload: bool = False,
        on_step: Callable[[Optimizer], object] | None = None,
        verbose: bool = False,
        keep_order: bool = False,
        save_frozen: bool | None = None,
    ) -> None:
        self._options = PeerOptions(
            dht=dht,
            run_id=run_id,
            strategy=strategy,
            name=name,
            checkpoint_dir=checkpoint_dir,
            shared_state=shared_state,
            begins_run=begins_run,
            min_peers=min_peers,
            overlap=overlap,
            offload=offload,
            verbose=verbose,
            on_step=on_step,
            save_frozen=save_frozen,
        )
        self._keeps_order = require_flag("keep_order", keep_order)
        self._order: PeerOrder | None = None
        self._deal: FrameworkDeal | None = None
        self._optimizer: PeerOptimizer | None = None
        self._monitored: str | None = None
        """This is the name of the metric for a `ReduceLROnPlateau`."""
        self._was_stopping: bool | None = None
        """It is `should_stop` as the last batch left it, once a later hook has seen that."""
        self._manual: ManualSteps | None = None
        self._saved_states: list[dict[str, Any]] = []
        self._borrowed: dict[str, Any] = {}
        """These are the user's values of the trainer's settings that are ours during a fit."""
        self._max_steps: int | None = None
        self._validation = ExitStack()
        self._samples = self._step = 0

    @property
    def peer_optimizer(self) -> Optimizer | None:
        """This is the latest `fit()`'s, for its `status()`, `last_round` and `publish()`."""
        return self._optimizer

    def count_samples(self, batch: Any) -> int:
        """Returns the rows of the batch's first tensor. Override it to count tokens, say."""
        return count_rows(batch)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """`on_fit_start` would be too late, since `configure_optimizers` may ask for the data."""
        if stage != "fit" or self._keeps_order or vars(trainer)["overfit_batches"]:
            return
        dht, strategy = self._options.dht, trainer.strategy

        def dealing_peer() -> Optimizer | None:
            """A step on batches of several loaders could not count each of them once."""
            self._validation.close()  # Training goes on, and the deal may have to take a step.
            peer, loaders = self._optimizer, trainer.fit_loop._combined_loader
            is_single = loaders is not None and len(loaders.flattened) == 1
            return peer if is_single and peer is not None and not peer.has_left else None

        self._deal = FrameworkDeal(dealing_peer, ranks=trainer.world_size)
        self._order = order = PeerOrder(
            strategy.broadcast(bytes(dht.peer_id) if isinstance(dht, DHT) else b""),
            os.environ.get("PL_GLOBAL_SEED"),
            rank=trainer.global_rank if trainer.world_size > 1 else None,
            deal=self._deal,
        )

        def process_dataloader(loader: Any) -> Any:
            """Every loader comes through here, once it has its `DistributedSampler`."""
            if trainer.training:
                order.set_epoch(trainer.current_epoch)
                loader = order.apply(loader)
            return type(strategy).process_dataloader(strategy, loader)

        vars(strategy).update(process_dataloader=process_dataloader)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning would load it too late to see that the run is over, and undo `offload`.
        if trainer.state.fn == "fit" and "optimizer_states" in checkpoint:
            self._saved_states, checkpoint["optimizer_states"] = checkpoint["optimizer_states"], []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_supported(trainer, pl_module)
        saved_states, self._saved_states = self._saved_states, []
        inner, schedulers = trainer.optimizers, [c.scheduler for c in trainer.lr_scheduler_configs]
        handles = trainer.strategy._lightning_optimizers
        configs = trainer.lr_scheduler_configs
        self._monitored = next((each.monitor for each in configs if each.reduce_on_plateau), None)
        self._optimizer = optimizer = PeerOptimizer(
            inner,
            self._options,
            model=pl_module,
            scheduler=schedulers,
            max_grad_norm=trainer.gradient_clip_val,
            max_steps=trainer.max_steps,
            world_size=trainer.world_size,
            checkpoint=next(iter(saved_states), None),
        )
        trainer.optimizers, trainer.strategy.lr_scheduler_configs = [optimizer], []
        if not pl_module.automatic_optimization:
            trainer.strategy._lightning_optimizers = handles  # `self.optimizers()` gives these.
            self._manual = _take_over_steps(trainer, inner, schedulers)
        settings, self._max_steps = vars(trainer), trainer.max_steps
        self._borrowed = {key: settings[key] for key in ("gradient_clip_val", "log_every_n_steps")}
        # We go first, so that all the other callbacks see the swarm's step.
        callbacks = sorted(settings["callbacks"], key=lambda each: each is not self)
        settings.update(gradient_clip_val=None, callbacks=callbacks)
        # No hook of a callback's reaches a checkpoint that holds only weights.
        vars(trainer.strategy).update(
            lightning_module_state_dict=lambda: optimizer.agreed_state_dict_of(pl_module)
        )
        self._follow(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.close()  # That of the sanity check.
        self._follow(trainer)
        self._set_epoch(trainer)  # Lightning skips the next hook in an epoch that it resumes.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_epoch(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._validation.close()
        self._samples, self._was_stopping = self.count_samples(batch), None
        if self._deal is not None:
            self._joined.claim(self._deal.claim())
        if self._manual is not None:
            self._manual.note_batch()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        if self._manual is None:
            self._joined.before_backward(self._samples, divisor=trainer.accumulate_grad_batches)
        elif self._manual.note_backward():
            self._joined.before_backward(self._samples, divisor=None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._manual is not None:
            self._manual.require_none_waiting()
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            self._joined.publish(loss=outputs["loss"].item() * trainer.accumulate_grad_batches)
        before, has_stepped = self._step, trainer.global_step != self._step
        self._follow(trainer)
        # A round or a catch-up may pass several steps at once, and most batches pass none.
        interval = self._borrowed["log_every_n_steps"]
        vars(trainer).update(log_every_n_steps=int(_has_passed(interval, before, self._step)))
        if has_stepped:  # Loggers number steps from 0, and Lightning is about to add one.
            trainer.fit_loop.epoch_loop._batches_that_stepped = max(self._step - 1, 0)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                _save_if_skipped(callback, trainer, before)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The agreed weights stay until training goes on, after any other callback's swap."""
        self._note_stopping(trainer)
        if self._optimizer is not None:
            self._validation.enter_context(self._optimizer.exporting(only_evaluates=True))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._submit_metric(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_stopping(trainer)
        self._validation.close()
        if not trainer.enable_validation:
            self._submit_metric(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Early stopping is about the model, which is the whole swarm's. Other stops are ours."""
        self._validation.close()
        if trainer.should_stop and self._was_stopping is False:
            self._joined.finish()
            self._follow(trainer)
        self._leave(trainer)  # Before Lightning moves the weights that we serve to the CPU.

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # After one Ctrl-C, Lightning ignores the next, which must still end the wait for peers.
        with until_ctrl_c() if isinstance(exception, KeyboardInterrupt) else nullcontext():
            self._leave(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave(trainer)  # If the run was over, no training began or ended.

    @property
    def _joined(self) -> PeerOptimizer:
        assert self._optimizer is not None
        return self._optimizer

    def _follow(self, trainer: Trainer) -> None:
        self._step, loop = self._joined.schedule_step, trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = self._step
        loop.manual_optimization.optim_step_progress.total.completed = self._step
        loop._batches_that_stepped = self._step
        if self._joined.finished:  # Unlike `should_stop`, this overrules `min_steps`.
            loop.max_steps = min(loop.max_steps, self._step)

    def _note_stopping(self, trainer: Trainer) -> None:
        if self._was_stopping is None:
            self._was_stopping = trainer.should_stop

    def _submit_metric(self, trainer: Trainer) -> None:
        if self._monitored is None:
            return
        if self._monitored not in trainer.callback_metrics:
            raise UsageError(
                f"ReduceLROnPlateau monitors {self._monitored!r}, which the module has not logged"
            )
        self._joined.submit_metric(trainer.callback_metrics[self._monitored])

    def _set_epoch(self, trainer: Trainer) -> None:
        if self._order is not None:
            self._order.set_epoch(trainer.current_epoch)

    def _leave(self, trainer: Trainer) -> None:
        if self._order is not None:
            vars(trainer.strategy).pop("process_dataloader", None)
            self._order = self._deal = None
        if self._manual is not None:
            del vars(trainer.strategy)["optimizer_step"]
            del vars(trainer.lightning_module)["lr_schedulers"]
            self._manual = None
        vars(trainer.strategy).pop("lightning_module_state_dict", None)
        self._validation.close()
        vars(trainer).update(self._borrowed)
        self._borrowed = {}
        if self._max_steps is not None:
            trainer.fit_loop.epoch_loop.max_steps, self._max_steps = self._max_steps, None
        if self._optimizer is not None:
            self._optimizer.close()


def _take_over_steps(
    trainer: Trainer, optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[Any]
) -> ManualSteps:
    """The peer's step still goes through Lightning, which has the scaler and the hooks."""
    strategy, [peer] = trainer.strategy, trainer.optimizers
    step_peer = partial(strategy.optimizer_step, peer, lambda: None)
    manual = ManualSteps(optimizers, schedulers, step_peer)
    vars(strategy).update(optimizer_step=manual.step)
    vars(trainer.lightning_module).update(lr_schedulers=manual.schedulers)
    return manual


def _has_passed(interval: int, before: int, step: int) -> bool:
    return interval > 0 and step // interval > before // interval


def _save_if_skipped(saver: ModelCheckpoint, trainer: Trainer, before: int) -> None:
    """It saves by itself only when the step lands on a multiple of its interval."""
    interval, step = saver._every_n_train_steps, trainer.global_step
    if not (_has_passed(interval, before, step) and step % interval):
        return
    metrics = saver._monitor_candidates(trainer)
    if saver.monitor is not None and saver.monitor not in metrics:
        saver._defer_save_until_validation = True
    elif not saver._should_skip_saving_checkpoint(trainer):
        saver._save_topk_checkpoint(trainer, metrics)
        saver._save_last_checkpoint(trainer, metrics)


def _require_supported(trainer: Trainer, module: LightningModule) -> None:
    require_max_steps(trainer.max_steps)
    strategy, schedulers = trainer.strategy, trainer.lr_scheduler_configs
    is_plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not is_plain or isinstance(strategy, DeepSpeedStrategy):
        raise UsageError(
            f"a PeerCallback runs on one device or under DDP, not under {type(strategy).__name__}"
        )
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise UsageError(
            "a DHT does not survive a fork, so each rank must run the script itself; "
            'use strategy="ddp", or one device'
        )
    stepped = (each for each in schedulers if not each.reduce_on_plateau)
    is_by_epoch = any((each.interval, each.frequency) != ("step", 1) for each in stepped)
    if is_by_epoch and module.automatic_optimization:
        raise UsageError(
            "the scheduler must follow the swarm's steps, since each peer has its own epochs; "
            'return it as {"scheduler": scheduler, "interval": "step"}'
        )
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise UsageError('peers clip only by norm; use gradient_clip_algorithm="norm"')
    for hook in "configure_gradient_clipping", "lr_scheduler_step":
        if is_overridden(hook, module):
            raise UsageError(
                f"{type(module).__name__}.{hook}() cannot act on the swarm's steps; remove it"
            )
