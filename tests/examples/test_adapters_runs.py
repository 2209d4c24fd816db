"""Whole runs under the adapters: each sample once, one end, one best model, and the same command.

Peers are threads. Under the `Trainer`, they share accelerate's state, which is the same for all.
"""

import logging
import math
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import EarlyStopping
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Helper, Synchronous
from peergrad.optim.lightning import PeerCallback
from peergrad.optim.transformers import PeerTrainer

pytestmark = [
    pytest.mark.examples,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

COUNT, BATCH = 400, 4
EVERY_BATCH = Synchronous(target_batch_size=1)


class Tally(lightning.LightningModule):
    """Only training on a sample moves its weight. `loss_at` gives the loss of an evaluation."""

    def __init__(self, loss_at=lambda step: 1.0, has_plateau=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(COUNT))
        self.loss_at, self.has_plateau, self.seen = loss_at, has_plateau, []

    def forward(self, labels):
        self.seen += labels.tolist() * self.training
        return {"loss": -self.weight[labels].mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.loss_at(self.global_step), batch_size=1)

    def configure_optimizers(self):
        inner = torch.optim.SGD(self.parameters(), lr=1)
        plateau = {"scheduler": ReduceLROnPlateau(inner, patience=0), "monitor": "val_loss"}
        return {"optimizer": inner, "lr_scheduler": plateau} if self.has_plateau else inner


class Evaluating(PeerTrainer):
    def evaluation_loop(self, *arguments, **options):
        result = super().evaluation_loop(*arguments, **options)
        result.metrics["eval_loss"] = self.model.loss_at(self.state.global_step)
        return result


def rows(count=COUNT):
    return [{"labels": each} for each in range(count)]


def with_transformers(dht, folder, model, steps, *, data, seed, workers, patience, **peer):
    callbacks = peer.pop("callbacks", [])
    options = {"save_strategy": "no", "dataloader_num_workers": workers}
    options |= {"lr_scheduler_type": "constant"}
    if patience or model.has_plateau:
        options |= {"eval_strategy": "steps", "eval_steps": 4}
    if patience:
        options |= {"save_strategy": "steps", "save_steps": 4, "load_best_model_at_end": True}
        callbacks.append(transformers.EarlyStoppingCallback(patience))
    if model.has_plateau:
        options |= {"lr_scheduler_type": "reduce_lr_on_plateau"}
        options |= {"lr_scheduler_kwargs": {"patience": 0}}
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        optim="sgd",
        learning_rate=1,
        data_seed=seed,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    data = {"train_dataset": data, "eval_dataset": rows(1), "callbacks": callbacks}
    trainer = Evaluating(model, arguments, **data, dht=dht, run_id="run", **peer)
    trainer.train()
    assert trainer.state.global_step == trainer.peer_optimizer.schedule_step
    return trainer.peer_optimizer


def with_lightning(dht, folder, model, steps, *, data, seed, workers, patience, **peer):
    callbacks = peer.pop("callbacks", []) + [EarlyStopping("val_loss", 0, patience)] * bool(
        patience
    )
    evaluates = bool(patience or model.has_plateau)
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[callback := PeerCallback(dht, run_id="run", **peer), *callbacks],
        max_steps=steps,
        val_check_interval=4 if evaluates else None,
        limit_val_batches=int(evaluates),
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(model, DataLoader(data, BATCH, num_workers=workers), DataLoader(rows(1)))
    assert (trainer.global_step, trainer.max_steps) == (
        callback.peer_optimizer.schedule_step,
        steps,
    )
    return callback.peer_optimizer


@pytest.fixture(autouse=True)
def _forget_the_frameworks_state(monkeypatch):
    """`TrainingArguments` resets accelerate's state, which another peer may be using."""
    forget = AcceleratorState._reset_state
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(AcceleratorState, "_reset_state", lambda **_: None)
    yield
    forget(reset_partial_state=True)


@pytest.fixture(params=[with_transformers, with_lightning], ids=["transformers", "lightning"])
def start(request, tmp_path):
    """Returns the future of a peer's optimizer."""
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        seed_dht = stack.enter_context(DHT())

        def start(model, steps, **options):
            dht = stack.enter_context(DHT(seed_dht.addresses))
            usual = {
                "data": rows(),
                "seed": 0,
                "workers": 0,
                "patience": 0,
                "strategy": EVERY_BATCH,
            }
            folder = tmp_path / options.pop("folder", str(dht.peer_id))
            return threads.submit(request.param, dht, folder, model, steps, **usual | options)

        start.is_trainer = request.param is with_transformers
        yield start


def assert_one_model(models, futures):
    optimizers = [each.result(90) for each in futures]
    assert all(each.finished for each in optimizers)
    assert len({each.global_step for each in optimizers}) == 1
    assert all(torch.equal(each.weight, models[0].weight) for each in models)
    return optimizers[0]


@pytest.mark.usefixtures("unforked_workers")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("strategy", [EVERY_BATCH, DiLoCo(inner_steps=5)], ids=["sync", "diloco"])
def test_no_sample_counts_twice_in_an_epoch_whatever_the_peers_seeds(start, strategy, workers):
    models, options = [Tally(), Tally()], {"strategy": strategy, "workers": workers}
    futures = [start(each, 20, seed=i, min_peers=2, **options) for i, each in enumerate(models)]
    opt = assert_one_model(models, futures)
    assert models[0].weight.count_nonzero() == opt.status().total_samples >= 80
    assert min(len(each.seen) for each in models) > 0


def test_a_peer_with_data_of_its_own_takes_an_order_of_its_own(start, caplog):
    models = [Tally(), Tally()]
    futures = [
        start(m, 10, data=rows(n), min_peers=2) for m, n in zip(models, (40, 39), strict=True)
    ]
    assert_one_model(models, futures)
    assert caplog.text.count("in an order of its own, since its dataset has") == 1
    assert all(max(Counter(each.seen[:36]).values()) == 1 for each in models)


def test_the_same_command_resumes_in_mid_epoch(start, tmp_path):
    class Stop(transformers.TrainerCallback, lightning.Callback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 30

        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 30

        def on_train_end(self, *_, **__):
            """Both have this hook, with different arguments."""

    first, second, third = Tally(), Tally(), Tally()
    options = {"checkpoint_dir": tmp_path / "saved"}
    assert not start(first, 100, callbacks=[Stop()], **options).result().finished
    assert start(second, 100, **options).result().finished
    assert sorted(first.seen + second.seen) == list(range(COUNT))
    assert start(third, 100, **options).result().finished
    assert (third.seen, third.weight.tolist()) == ([], second.weight.tolist())


@pytest.mark.parametrize("strategy", [EVERY_BATCH, DiLoCo(inner_steps=4)], ids=["sync", "diloco"])
def test_one_peers_early_stopping_ends_the_run_for_all(start, strategy):
    models, options = [Tally(), Tally()], {"strategy": strategy, "min_peers": 2}
    futures = [start(models[0], 90, patience=2, **options), start(models[1], 90, **options)]
    if start.is_trainer:  # Only the first loads its best model.
        assert len({each.result(90).global_step for each in futures}) == 1
    else:
        assert_one_model(models, futures)
    assert all(each.result().finished and each.result().schedule_step < 30 for each in futures)


def test_a_late_peer_ends_with_the_best_model_though_it_never_saved_that(start):
    if not start.is_trainer:
        pytest.skip("Lightning loads no model at the end")
    is_past_best, has_joined, at_best = threading.Event(), threading.Event(), []

    class First(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            at_best.append(model.weight.detach().clone())
            if state.global_step == 8:
                is_past_best.set()
                assert has_joined.wait(60)

    class Second(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            has_joined.set()

    models = [Tally(lambda step: float(abs(step - 4))) for _ in range(2)]
    futures = [start(models[0], 90, patience=3, callbacks=[First()])]
    assert is_past_best.wait(60)
    futures.append(start(models[1], 90, patience=3, callbacks=[Second()]))
    assert_one_model(models, futures)
    assert torch.equal(models[1].weight, at_best[0])


def test_a_restart_remembers_the_best_model(start, tmp_path):
    if not start.is_trainer:
        pytest.skip("Lightning loads no model at the end")

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 10

    models = [Tally(lambda step: float(abs(step - 4))) for _ in range(3)]
    options = {"checkpoint_dir": tmp_path / "saved", "folder": "output", "patience": 9}
    assert not start(models[0], 20, callbacks=[Stop()], **options).result().finished
    for each in models[1:]:
        assert start(each, 20, **options).result().finished
        assert torch.equal(each.weight, models[0].weight)
    assert models[0].weight.count_nonzero() == 4 * BATCH


def test_the_lease_may_run_out_just_after_an_evaluation(start):
    class Overflowing(Tally):
        def forward(self, labels):
            is_bad = self.training and len(self.seen) < 8 * BATCH
            return {"loss": super().forward(labels)["loss"] * (math.nan if is_bad else 1)}

    assert start(Overflowing(has_plateau=True), 6).result().finished


def test_reduce_lr_on_plateau_follows_the_agreed_metric(start):
    models = [Tally(has_plateau=True) for _ in range(2)]
    opt = assert_one_model(models, [start(each, 14, min_peers=2) for each in models])
    assert (opt.metric.step, opt.param_groups[0]["lr"]) == (12, pytest.approx(0.01))


@pytest.mark.parametrize("ending", [KeyboardInterrupt, ZeroDivisionError])
def test_lightning_waits_for_a_peer_after_ctrl_c_until_a_second_one(tmp_path, caplog, ending):
    class Ending(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            model = Tally()
            inner, dht = model.configure_optimizers(), stack.enter_context(DHT(seed.addresses))
            # It never asks for the state.
            stack.enter_context(Helper(inner, dht, run_id="run", model=model, strategy=EVERY_BATCH))
            while len(trainer.optimizers[0].status().peers) < 2:
                pass
            raise ending

    def interrupt(record):
        if record.msg.startswith("close() waits"):
            os.kill(os.getpid(), signal.SIGINT)
        return True

    options = {"data": rows(), "seed": 0, "workers": 0, "patience": 0, "strategy": EVERY_BATCH}
    with ExitStack() as stack:
        seed = stack.enter_context(DHT())
        stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        logging.getLogger("peergrad.optim").addFilter(interrupt)
        stack.callback(logging.getLogger("peergrad.optim").removeFilter, interrupt)
        with pytest.raises(SystemExit if ending is KeyboardInterrupt else ending):
            with_lightning(seed, tmp_path, Tally(), 9, callbacks=[Ending()], **options)
    assert ("close() waits" in caplog.text) == (ending is KeyboardInterrupt)
    assert "still lacks" not in caplog.text
