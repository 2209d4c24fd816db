"""Makes the Hugging Face `Trainer` a peer. It needs `peergrad-optim[transformers]`."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from peergrad.dht import DHT
from peergrad.optim._api._optimizer import Optimizer
from peergrad.optim._arguments import Folder, SharedObjects
from peergrad.optim._checkpoint._directory import CheckpointDirectory
from peergrad.optim._frameworks._best_model import BestCheckpoint, BestModelVote, changing_tensors
from peergrad.optim._frameworks._metrics import TrainingMetrics
from peergrad.optim._frameworks._optimizer import (
    PeerOptimizer,
    PeerOptions,
    count_rows,
    require_max_steps,
)
from peergrad.optim._frameworks._ordering._dealt import FrameworkDeal
from peergrad.optim._frameworks._ordering._loaders import PeerOrder
from peergrad.optim.strategy import Strategy
from peergrad.utils import UsageError, file_kind, require_flag

try:
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.utils import broadcast_object_list
    from transformers import DefaultFlowCallback, Trainer
    from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
    from transformers.trainer_utils import TrainOutput, has_length
    from transformers.training_args import OptimizerNames
except ImportError as error:
    raise ImportError(
        "peergrad.optim.transformers needs transformers and accelerate; "
        f"pip install 'peergrad-optim[transformers]' ({error})"
    ) from error

__all__ = ["PeerTrainer"]

# If one of these were renamed, our override would never run, and training would be subtly wrong.
_PRIVATE_HOOKS = (
    "_clip_grad_norm",
    "_get_train_sampler",
    "_init_training_state",
    "_load_optimizer_and_scheduler",
    "_maybe_log_save_evaluate",
    "_prepare_for_training",
    "_run_epoch",
)
# The length that we give an epoch of a stream. `state.epoch` can still tell its batches apart.
_STREAM_STEPS = 10**9


class PeerTrainer(Trainer):
    """This `Trainer`'s `train()` joins a run, and returns when the swarm has had `max_steps`.

    `state.global_step` is the swarm's step, so logging, evaluation and saving follow that too. The
    optimizer, the scheduler and `max_grad_norm` come from the `TrainingArguments` as usual.

    The swarm deals the training data out, or else each peer takes an order of its own, unless
    `keep_order` is set. A callback that stops training at an evaluation ends the run for all.

    The other named arguments are those of `Optimizer` and of its `state_dict`, and the rest go to
    `Trainer`.
    """

    def __init__(
        self,
        *args: Any,
        dht: DHT | None,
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
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        _require_supported(self)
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
        self._peer_optimizer: PeerOptimizer | None = None
        self._peer_metrics = TrainingMetrics()
        self._batches_per_epoch = 1
        self._keeps_order = require_flag("keep_order", keep_order)
        [self._peer_id] = broadcast_object_list(
            [bytes(dht.peer_id) if isinstance(dht, DHT) else b""]
        )
        self._order = self._new_order()
        self._deal: FrameworkDeal | None = None
        self._resumed_from: str | None = None

    @property
    def peer_optimizer(self) -> Optimizer | None:
        """This is the latest `train()`'s, for its `status()`, `last_round` and `publish()`."""
        return self._peer_optimizer

    def count_samples(self, batch: Any) -> int:
        """Returns the rows of the batch's first tensor. Override it to count tokens, say."""
        return count_rows(batch)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        if resume_from_checkpoint is None and self._options.checkpoint_dir is not None:
            ours = self._own_checkpoint() if self.args.process_index == 0 else None
            [resume_from_checkpoint] = broadcast_object_list([ours])
        self._peer_optimizer, self._peer_metrics = None, TrainingMetrics()
        with ExitStack() as training:
            vote, options = None, self._options
            if self.args.load_best_model_at_end and isinstance(options.dht, DHT):
                vote = BestModelVote(options.dht, options.run_id)
                training.callback(vote.close)
            training.callback(self._leave)
            output: TrainOutput = super().train(resume_from_checkpoint, *args, **kwargs)
            if self.args.load_best_model_at_end and self._joined().finished:
                self._agree_on_best_model(vote)
        return output._replace(training_loss=output.metrics["train_loss"])

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Early stopping is about the model, which is the whole swarm's. Other stops are ours."""
        was_stopping = self.control.should_training_stop
        metrics = super().evaluate(*args, **kwargs)
        if (peer := self._training_peer()) is not None:
            name = f"eval_{(self.args.metric_for_best_model or 'loss').removeprefix('eval_')}"
            if isinstance(self._wrapped[1], ReduceLROnPlateau) and name in metrics:
                peer.submit_metric(metrics[name])
            if self.control.should_training_stop and not was_stopping:
                peer.finish()
        return metrics

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        return loader if self._keeps_order else self._new_order().apply(loader)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """`train()` calls it once the model is on its device, and before it loads a checkpoint."""
        accelerated: Any = self.optimizer
        if not self.is_in_train or not isinstance(accelerated, AcceleratedOptimizer):
            return super().create_scheduler(num_training_steps, optimizer)
        inner = accelerated.optimizer
        self._wrapped: tuple[Any, Any] = inner, super().create_scheduler(num_training_steps, inner)
        peer = PeerOptimizer(
            inner,
            self._options,
            model=cast(Any, self.model),
            scheduler=self._wrapped[1],
            max_grad_norm=self.args.max_grad_norm,
            max_steps=num_training_steps,
            world_size=self.args.world_size,
            checkpoint=self._saved_state(),
        )
        self._peer_optimizer, scheduler = peer, _SchedulerStandIn(peer)
        self.pop_callback(DefaultFlowCallback)
        self.callback_handler.callbacks.insert(
            0, _SwarmFlowCallback(peer, scheduler, self._peer_metrics)
        )
        # In place, since the accelerator unscales the gradients through this very object.
        AcceleratedOptimizer.__init__(accelerated, peer, False, accelerated.scaler)
        self.lr_scheduler = cast(Any, scheduler)
        return self.lr_scheduler

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Nobody knows how many batches of ours the run will take."""
        _, steps, examples, samples, batch_size, batches, max_steps = (
            super().set_initial_training_values(args, dataloader)
        )
        if not has_length(dataloader):
            steps, batches = _STREAM_STEPS, _STREAM_STEPS * args.gradient_accumulation_steps
        self._batches_per_epoch = batches or 1
        return sys.maxsize, steps, examples, samples, batch_size, batches, max_steps

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if not batches:  # The stream has ended.
            self.control.should_epoch_stop = True
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        optimizer, samples = self._joined(), self.count_samples(inputs)
        if (is_weighted := getattr(self, "loss_is_scaled_for_ga", None)) is None:
            is_weighted = num_items_in_batch is not None or self.compute_loss_func is not None
        divisor = None if is_weighted else self.current_gradient_accumulation_steps
        optimizer.before_backward(samples, divisor=divisor)
        if self._deal is not None:
            optimizer.claim(self._deal.claim())
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._peer_metrics.add_batch(samples, self.accelerator.reduce(loss, "mean").item())
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """`Trainer` takes each global step for one local step, and so miscounts these."""
        optimizer, metrics = self._peer_optimizer, self._peer_metrics
        if optimizer is not None and "train_loss" in logs:
            # This log is the last. `train()` may next load other weights, which we must not serve.
            optimizer.close()
            step, seconds = optimizer.schedule_step, logs["train_runtime"]
            logs.update(metrics.totals(step, seconds, self.args.world_size))
        elif optimizer is not None and "loss" in logs and self.is_in_train:
            logs["loss"] = metrics.take_loss()
        super().log(logs, start_time)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._exporting(only_evaluates=True):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._exporting():
            super().save_model(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Callbacks may export the model too, in `on_save` and `on_evaluate`."""
        saves, evaluates = self.control.should_save, self.control.should_evaluate
        with self._exporting(only_evaluates=not saves) if saves or evaluates else nullcontext():
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._joined().finished:  # With local steps, ending the run has taken one more round.
            self.state.global_step = self._joined().schedule_step

    def _training_peer(self) -> PeerOptimizer | None:
        peer = self._peer_optimizer
        return None if peer is None or peer.has_left else peer

    def _leave(self) -> None:
        if self._peer_optimizer is not None:
            self._peer_optimizer.close()
            self.optimizer, self.lr_scheduler = self._wrapped

    def _agree_on_best_model(self, vote: BestModelVote | None) -> None:
        state, model, best = self.state, cast(Any, self.model), None
        sign = -1.0 if self.args.greater_is_better else 1.0
        if vote is not None:
            if state.best_model_checkpoint is not None and state.best_metric is not None:
                best = BestCheckpoint(sign * state.best_metric, state.best_global_step or 0)
            best = vote.agree(model, best)
        if (best := broadcast_object_list([best])[0]) is None:
            return
        if self.args.world_size > 1:
            for tensors in changing_tensors(model):
                for each in tensors:
                    torch.distributed.broadcast(each, 0)
        if best.step != state.best_global_step:
            state.best_model_checkpoint = None  # It is on another peer's disk.
        state.best_metric, state.best_global_step = sign * best.loss, best.step

    def _exporting(self, *, only_evaluates: bool = False) -> AbstractContextManager[None]:
        peer = self._peer_optimizer
        return nullcontext() if peer is None else peer.exporting(only_evaluates=only_evaluates)

    def _clip_grad_norm(self, model: Any) -> None:
        """The peer clips the averaged gradient instead."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The peer has resumed as it joined."""

    def _own_checkpoint(self) -> str | None:
        """Returns the Trainer's latest whole checkpoint of the run that `checkpoint_dir` holds.

        Without that, the Trainer would forget its best checkpoint, and soon delete it.
        """
        # The Trainer writes its state last.
        states = Path(self.args.output_dir or "").glob(f"checkpoint-*/{TRAINER_STATE_NAME}")
        if (latest := max(states, key=lambda each: each.stat().st_mtime_ns, default=None)) is None:
            return None
        lineage = None
        if file_kind(path := latest.with_name(OPTIMIZER_NAME)) == "file":
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            lineage = saved.get("lineage") or ""
        is_ours = CheckpointDirectory(self._options.checkpoint_dir).has_lineage(lineage)
        return str(latest.parent) if is_ours else None

    def _saved_state(self) -> object:
        """Under DDP, `Trainer` would read the whole state onto the device of each rank."""
        if self._resumed_from is None or self.args.process_index:
            return None
        path = Path(self._resumed_from, OPTIMIZER_NAME)
        return torch.load(path, map_location="cpu", weights_only=True) if file_kind(path) else None

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler: Any = super()._get_train_sampler(*args, **kwargs)
        if type(sampler).__name__ == "BatchRebalanceSampler" and not self._keeps_order:
            sampler.seed = self._new_order().seed
        return sampler

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """The loader may come from an override of `get_train_dataloader` that never calls ours."""
        max_steps, loader, *others = args
        self._resumed_from = others[0] if others else kwargs["resume_from_checkpoint"]
        self._deal = None
        if type(loader).__name__ != "DataLoaderDispatcher":  # There, only one rank reads.
            self._deal = FrameworkDeal(self._training_peer, ranks=self.args.world_size)
        self._order = self._new_order(self._deal)
        loader = loader if self._keeps_order else self._order.apply(loader)
        return super()._prepare_for_training(max_steps, loader, *others, **kwargs)  # type: ignore[no-untyped-call]

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Our place in the data follows from the saved epoch, and not from the swarm's step."""
        super()._init_training_state(*args, **kwargs)
        batches = round((self.state.epoch or 0) * self._batches_per_epoch)
        epochs, batches = divmod(batches, self._batches_per_epoch)
        return epochs, 0 if self.args.ignore_data_skip else batches

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if (peer := self._joined()).finished or peer.schedule_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        self._order.set_epoch(kwargs["epoch"])
        if self._deal is not None and kwargs["epoch"] == kwargs["epochs_trained"]:
            self._deal.batches_to_skip = kwargs["steps_trained_in_current_epoch"]
        # Once a resumed epoch has wrapped the sampler of several ranks, `Trainer` cannot reach it.
        layer = kwargs["train_dataloader"]
        while layer is not None:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(kwargs["epoch"])
            layer = getattr(layer, "batch_sampler", None)
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _new_order(self, deal: FrameworkDeal | None = None) -> PeerOrder:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return PeerOrder(self._peer_id, seed, deal=deal)

    def _joined(self) -> PeerOptimizer:
        if self._peer_optimizer is None:
            raise UsageError(
                "the PeerTrainer has not joined its run; call train(), and in an override of "
                "create_scheduler(), set self.lr_scheduler and then call super()"
            )
        return self._peer_optimizer


class _SwarmFlowCallback(DefaultFlowCallback):
    """This takes the place of the first callback, so that all the others see the swarm's step."""

    def __init__(
        self, optimizer: PeerOptimizer, scheduler: "_SchedulerStandIn", metrics: TrainingMetrics
    ) -> None:
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._metrics = metrics

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self._metrics.first_step = self._optimizer.schedule_step

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._scheduler.note_rates()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loss = self._metrics.end_step(only_finite=args.logging_nan_inf_filter)
        self._optimizer.publish(loss=loss)
        # `Trainer` has just added one. A round or a catch-up may pass several steps at once.
        for step in range(state.global_step, self._optimizer.schedule_step + 1):
            state.global_step = step
            super().on_step_end(args, state, control)
        state.global_step = self._optimizer.schedule_step
        # The run may end sooner than `max_steps`.
        control.should_training_stop |= self._optimizer.finished


class _SchedulerStandIn:
    """`Trainer` holds this as its scheduler. The peer steps, saves and loads the real one."""

    def __init__(self, optimizer: PeerOptimizer) -> None:
        self._optimizer = optimizer
        self.note_rates()

    def note_rates(self) -> None:
        """Call it before each step, since `Trainer` logs the rates that the step has used."""
        self._rates = [float(group["lr"] or 0) for group in self._optimizer.param_groups]

    def get_last_lr(self) -> list[float]:
        return self._rates

    def step(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _require_supported(trainer: Trainer) -> None:
    if missing := [name for name in _PRIVATE_HOOKS if not hasattr(Trainer, name)]:
        raise UsageError(
            f"this version of transformers has no Trainer.{missing[0]}; install one that "
            "peergrad-optim[transformers] allows, or upgrade peergrad-optim"
        )
    args, kind = trainer.args, trainer.accelerator.distributed_type.value
    require_max_steps(args.max_steps)
    if trainer.is_fsdp_enabled or not (kind == "NO" or kind.startswith("MULTI_")):
        raise UsageError(f"a PeerTrainer runs in one process or under DDP, and not under {kind}")
    if args.auto_find_batch_size:
        raise UsageError("auto_find_batch_size would restart a peer; set the batch size yourself")
    if any(part in args.optim for part in ("lomo", "layerwise", "schedule_free")):
        raise UsageError(
            f"optim={OptimizerNames(args.optim).value!r} changes the weights outside its step(), "
            "so peers cannot share it; choose another"
        )
