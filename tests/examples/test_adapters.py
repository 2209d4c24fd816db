"""The adapters for the Hugging Face `Trainer` and for Lightning, against plain PyTorch.

Another peer is a plain loop on a thread. With `min_peers=2` and a target of one sample, every step
has one batch from each, so with `keep_order=True` its result is known.
"""

import contextlib
import copy
import gc
import itertools
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import lightning
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file
from torch.utils.data import DataLoader, IterableDataset, default_collate

from peergrad.dht import DHT
from peergrad.optim import (
    Adaptive,
    DiLoCo,
    Optimizer,
    ProgressTracker,
    RunFinishedError,
    Synchronous,
)
from peergrad.optim._step._beginning import Beginning
from peergrad.optim.lightning import PeerCallback
from peergrad.optim.transformers import PeerTrainer
from peergrad.utils import ClosedError, MismatchError, UsageError

pytestmark = [
    pytest.mark.examples,
    # Lightning's advice on workers, checkpoints and the like, and its use of torch's internals.
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning"),
]

LR, CLIP, BATCH = 0.5, 0.8, 4
EVERY_BATCH = Synchronous(target_batch_size=1)


class Net(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.linear = torch.nn.Linear(3, 2)
        self.dtypes = set()

    def forward(self, x, labels):
        output = self.linear(x)
        self.dtypes.add(output.dtype)
        return {"loss": (output.float() - labels).square().mean()}


def rows(count, seed=0):
    values = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return [{"x": each[:3], "labels": each[3:]} for each in values]


def batches(data, size=BATCH):
    """Endless, with a short one at the end of each epoch."""
    return itertools.cycle([data[at : at + size] for at in range(0, len(data), size)])


def sgd(model, steps):
    """Unlike Adam, it shows a wrong scale of the gradient."""
    inner = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.5)
    return inner, torch.optim.lr_scheduler.LambdaLR(inner, lambda step: 1 - step / steps)


def plain_torch(global_batches, steps, clip=CLIP):
    model, losses = Net(), []
    inner, scheduler = sgd(model, steps)
    for batch in itertools.islice(global_batches, steps):
        losses.append(model(**default_collate(batch))["loss"])
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        inner.step()
        scheduler.step()
        inner.zero_grad()
    return model, [loss.item() for loss in losses]


def plain_peer(dht, steps, strategy=EVERY_BATCH, **options):
    model = Net()
    inner, scheduler = sgd(model, steps)
    options |= {"model": model, "scheduler": scheduler, "max_grad_norm": CLIP}
    return model, Optimizer(inner, dht, run_id="run", strategy=strategy, **options)


def train(model, opt, stream, until):
    with opt:
        while opt.global_step < until:
            batch = next(stream)
            model(**default_collate(batch))["loss"].backward()
            opt.step(batch_size=len(batch))
            opt.zero_grad()


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@dataclass
class Result:
    model: Net
    optimizer: Optimizer
    step: int
    losses: dict
    """By the step that they were logged for, from 1."""
    checkpoints: dict
    trainer: object


@dataclass
class Setup:
    dht: DHT
    folder: Path
    data: object
    steps: int
    strategy: object = EVERY_BATCH
    accumulate: int = 1
    clip: float = CLIP
    log_every: int = 1
    save_every: int = 1000
    resume: Path | None = None
    precision: str = "fp32"
    first_scale: float = 2.0**10
    seed: int = 0
    callbacks: tuple = ()
    min_peers: int = 1
    overlap: bool = False
    keep_order: bool = True
    begins_run: bool = True
    run_id: str = "run"
    validation: object = None

    @property
    def membership(self):
        names = "dht", "strategy", "min_peers", "overlap", "keep_order", "begins_run", "run_id"
        return {"name": "adapter", **{name: vars(self)[name] for name in names}}


def hf_arguments(folder, **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=BATCH, **quiet, **options
    )


def with_transformers(setup):
    model = Net(setup.seed)
    arguments = hf_arguments(
        setup.folder,
        max_steps=setup.steps,
        gradient_accumulation_steps=setup.accumulate,
        max_grad_norm=setup.clip,
        logging_steps=setup.log_every,
        save_steps=setup.save_every,
        train_sampling_strategy="sequential",
        bf16=setup.precision == "bf16",
    )
    optimizers = sgd(model, setup.steps)
    trainer = PeerTrainer(
        model,
        arguments,
        train_dataset=setup.data,
        eval_dataset=setup.validation,
        optimizers=optimizers,
        **setup.membership,
    )
    for callback in setup.callbacks:
        trainer.add_callback(callback)
    if setup.precision == "scaled":  # As `fp16=True` has it on a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", setup.first_scale)
        trainer.accelerator.native_amp = True
        trainer.accelerator.state._mixed_precision = "fp16"
    step = trainer.train(resume_from_checkpoint=setup.resume and str(setup.resume)).global_step
    losses = {each["step"]: each["loss"] for each in trainer.state.log_history if "loss" in each}
    saved = {int(path.name.split("-")[1]): path for path in setup.folder.glob("checkpoint-*")}
    return Result(model, trainer.peer_optimizer, step, losses, saved, trainer)


class Module(lightning.LightningModule):
    def __init__(self, seed=0, steps=1, interval="step"):
        super().__init__()
        net = Net(seed)
        self.linear, self.dtypes, self.steps, self.interval = net.linear, set(), steps, interval

    def training_step(self, batch):
        loss = Net.forward(self, **batch)["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        inner, scheduler = sgd(self, self.steps)
        return [inner], [{"scheduler": scheduler, "interval": self.interval}]


class Losses(Logger):
    name, version = "losses", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_metrics(self, metrics, step=None):
        assert step + 1 not in self.values
        self.values[step + 1] = metrics["loss"]

    def log_hyperparams(self, params):
        pass


def lightning_trainer(callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    quiet["enable_checkpointing"] = len(callbacks) > 1
    return lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet | options)


def with_lightning(setup):
    model, peer = Module(setup.seed, setup.steps), PeerCallback(**setup.membership)
    scaler = torch.amp.GradScaler("cpu", setup.first_scale)
    precision = {
        "fp32": {},
        "bf16": {"precision": "bf16-mixed"},
        "scaled": {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]},
    }
    saver = ModelCheckpoint(
        setup.folder, "{step}", every_n_train_steps=setup.save_every, save_top_k=-1
    )
    trainer = lightning_trainer(
        [saver, *setup.callbacks, peer],
        max_steps=setup.steps,
        accumulate_grad_batches=setup.accumulate,
        gradient_clip_val=setup.clip,
        log_every_n_steps=setup.log_every,
        logger=Losses(),
        num_sanity_val_steps=0,
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        **precision[setup.precision],
    )
    validation = setup.validation and DataLoader(setup.validation, BATCH)
    if validation:
        model.validation_step = lambda batch: Net.forward(model, **batch)
    trainer.fit(model, DataLoader(setup.data, BATCH), validation, ckpt_path=setup.resume)
    assert (trainer.gradient_clip_val, trainer.log_every_n_steps) == (setup.clip, setup.log_every)
    saved = {int(path.stem.split("=")[1]): path for path in setup.folder.glob("*.ckpt")}
    step, losses = trainer.global_step, trainer.logger.values
    return Result(model, peer.peer_optimizer, step, losses, saved, trainer)


@pytest.fixture
def dht():
    with DHT() as dht:
        yield dht


@pytest.fixture(autouse=True)
def _forget_accelerates_state(monkeypatch):
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(params=[with_transformers, with_lightning], ids=["transformers", "lightning"])
def run(request, dht, tmp_path):
    numbers = itertools.count()
    return lambda *arguments, **options: request.param(
        Setup(dht, tmp_path / str(next(numbers)), *arguments, **options)
    )


@pytest.fixture
def other_dht(dht):
    with ThreadPoolExecutor() as threads, DHT(dht.addresses) as other:
        yield other, threads


def pairs(ours, theirs):
    return (one + other for one, other in zip(ours, theirs, strict=True))


def test_many_batches_and_epochs_make_a_step_as_one_large_batch_would(run):
    data = rows(10)
    result = run(data, 6, Synchronous(target_batch_size=20), log_every=2, save_every=3)
    expected, _ = plain_torch(itertools.repeat(data), 6)
    torch.testing.assert_close(weights(result.model), weights(expected))
    assert (result.step, result.optimizer.global_step) == (6, 6)
    assert list(result.optimizer.last_round.weights.values()) == [20]
    assert (list(result.losses), sorted(result.checkpoints)) == ([2, 4, 6], [3, 6])
    with pytest.raises(ClosedError):
        result.optimizer.step()


@pytest.mark.parametrize("count", [14, 18], ids=["a short batch", "a short window"])
def test_accumulation_gives_the_true_mean_and_count(run, count):
    data = rows(count)
    result = run(data, 6, accumulate=2, clip=1000)
    expected, _ = plain_torch(batches(data, 2 * BATCH), 6, clip=1000)
    torch.testing.assert_close(weights(result.model), weights(expected))
    assert list(result.optimizer.last_round.weights.values()) == [count % (2 * BATCH)]


def test_two_peers_agree_and_clip_the_averaged_gradient(run, other_dht):
    (other, threads), ours, theirs = other_dht, rows(10), rows(7, seed=1)
    model, opt = plain_peer(other, 8, min_peers=2)
    done = threads.submit(train, model, opt, batches(theirs), 8)
    result = run(ours, 8, min_peers=2, seed=1)
    done.result()
    assert torch.equal(weights(result.model), weights(model))
    expected, _ = plain_torch(pairs(batches(ours), batches(theirs)), 8)
    torch.testing.assert_close(weights(model), weights(expected))
    unclipped, _ = plain_torch(pairs(batches(ours), batches(theirs)), 8, clip=1000)
    assert not torch.allclose(weights(model), weights(unclipped), atol=0.01)


def test_a_late_joiner_takes_up_the_swarms_step_and_schedule(run, other_dht):
    (other, threads), ours, theirs = other_dht, rows(10), rows(7, seed=1)
    stream = batches(theirs)
    model, alone = plain_peer(other, 8)
    train(model, alone, stream, 5)
    model, opt = plain_peer(other, 8, min_peers=2)
    opt.load_state_dict(alone.state_dict())
    done = threads.submit(train, model, opt, stream, 8)
    result = run(ours, 8, min_peers=2, seed=1)
    done.result()
    assert (result.step, list(result.losses)) == (8, [6, 7, 8])
    assert torch.equal(weights(result.model), weights(model))
    expected, _ = plain_torch(pairs(itertools.chain([[]] * 5, batches(ours)), batches(theirs)), 8)
    torch.testing.assert_close(weights(model), weights(expected))


def test_a_joiner_of_a_finished_run_gets_its_weights_and_does_not_train(run, other_dht):
    model, alone = plain_peer(other_dht[0], 3)
    train(model, alone, batches(rows(8)), 3)
    with plain_peer(other_dht[0], 3)[1] as donor:
        donor.load_state_dict(alone.state_dict())
        result = run(rows(8), 3, seed=1)
    assert (result.step, result.model.dtypes) == (3, set())
    assert torch.equal(weights(result.model), weights(model))


@pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=8), DiLoCo(inner_steps=2)], ids=["sync", "diloco"]
)
@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_a_resumed_peer_ends_in_the_same_state(run, strategy):
    whole = run(rows(8), 8, strategy, save_every=4)
    earlier = {"save_every": 4, "seed": 1, "resume": whole.checkpoints[4]}
    resumed = run(rows(8), 8, strategy, run_id="again", **earlier)
    assert resumed.step == 8
    assert resumed.losses[6] == whole.losses[6]
    states = resumed.optimizer.state_dict(), whole.optimizer.state_dict()
    assert states[0]["state_digest"] == states[1]["state_digest"]
    assert states[0]["history"]["samples"] == states[1]["history"]["samples"]

    path = whole.checkpoints[8]
    saved = torch.load(path / "optimizer.pt" if path.is_dir() else path, weights_only=True)
    [state] = saved.get("optimizer_states", [saved])
    assert state["state_digest"] == states[1]["state_digest"]
    over = run(rows(8), 8, strategy, save_every=4, seed=1, resume=path)
    assert (over.step, over.model.dtypes) == (8, set())
    assert torch.equal(weights(over.model), weights(whole.model))
    with pytest.raises(RunFinishedError):
        run(rows(8), 8, strategy, **earlier)


def test_with_local_steps_max_steps_counts_inner_steps(run, other_dht):
    strategy, data = DiLoCo(inner_steps=3), rows(10)
    model, opt = plain_peer(other_dht[0], 12, strategy)
    train(model, opt, batches(data), 4)
    result = run(data, 12, strategy, log_every=5)
    assert (result.step, result.optimizer.global_step, list(result.losses)) == (12, 4, [6, 12])
    assert torch.equal(weights(result.model), weights(model))


def test_the_model_ends_with_the_agreed_weights_after_streaming_diloco(run):
    result = run(rows(10), 8, DiLoCo(inner_steps=4, fragments=2), overlap=True)
    agreed = result.optimizer.state_dict()["weights"].values()
    assert torch.equal(weights(result.model), torch.cat([each.flatten() for each in agreed]))


def flat(state):
    return torch.cat([each.flatten() for each in state.values()])


def saved_weights(path):
    if path.is_dir():
        return flat(dict(sorted(load_file(path / "model.safetensors").items(), reverse=True)))
    return flat(torch.load(path, weights_only=True)["state_dict"])


@pytest.mark.parametrize("weights_only", [False, True])
def test_what_is_saved_evaluated_and_left_in_mid_round_is_the_agreed_model(
    run, tmp_path, monkeypatch, weights_only
):
    class InMidRound(transformers.TrainerCallback, lightning.Callback):
        batches = 0

        def on_step_end(self, args, state, control, **_):
            self.batches += 1
            args.save_only_model = weights_only
            control.should_evaluate = control.should_save = self.batches == 6
            control.should_training_stop = self.batches == 7

        def on_save(self, args, state, control, model, **_):
            evaluated.append(weights(model))

        def on_train_batch_end(self, trainer, *_):
            self.batches += 1
            if self.batches == 6:
                trainer.save_checkpoint(tmp_path / "0/step=4.ckpt", weights_only=weights_only)
            trainer.should_stop = self.batches == 7

        def on_train_end(self, *_, **__):
            """Both have this hook, with different arguments."""

    def note_weights(self, x, labels, forward=Net.forward):
        (evaluated if not self.training else trained).append(weights(self))
        return forward(self, x, labels)

    evaluated, trained, strategy = [], [], DiLoCo(inner_steps=4)
    monkeypatch.setattr(Net, "forward", note_weights)
    result = run(rows(24), 12, strategy, callbacks=[InMidRound()], validation=rows(4))
    agreed = flat(result.optimizer.state_dict()["weights"])
    assert [torch.equal(each, agreed) for each in trained[3:]] == [False, True, False, False]
    assert evaluated
    for each in *evaluated, saved_weights(result.checkpoints[4]), weights(result.model):
        assert torch.equal(each, agreed)


def test_checkpoints_are_saved_when_the_step_jumps_over_theirs(run):
    result = run(rows(8), 12, DiLoCo(inner_steps=3), save_every=4)
    assert sorted(result.checkpoints) == [6, 9, 12]


def test_placeholder_weights_wait_for_the_run(run, other_dht, monkeypatch):
    def note_wait(*arguments, reason_to_wait=Beginning.reason_to_wait):
        is_waiting.set()
        return reason_to_wait(*arguments)

    def begin_later():
        assert is_waiting.wait(60)
        train(*plain_peer(other, 2, min_peers=2), batches(theirs), 2)

    (other, threads), is_waiting = other_dht, threading.Event()
    ours, theirs = rows(8), rows(8, seed=1)
    monkeypatch.setattr(Beginning, "reason_to_wait", note_wait)
    done = threads.submit(begin_later)
    result = run(ours, 2, seed=1, begins_run=False, min_peers=2)
    done.result()
    expected, _ = plain_torch(pairs(batches(ours), batches(theirs)), 2)
    torch.testing.assert_close(weights(result.model), weights(expected))


def test_an_optimizer_that_accelerate_has_prepared_is_refused(dht):
    model = Net()
    prepared = Accelerator(cpu=True).prepare(sgd(model, 1)[0])
    with pytest.raises(UsageError, match=r"AcceleratedOptimizer may skip.*prepare\(opt\)"):
        Optimizer(prepared, dht, run_id="run", strategy=EVERY_BATCH)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_a_scheduler_on_accelerates_wrapper_is_named(dht):
    model = Net()
    inner = torch.optim.SGD(model.parameters())
    opt = Optimizer(inner, dht, run_id="run", strategy=EVERY_BATCH, batch_size=1)
    prepared = Accelerator(cpu=True).prepare(opt)
    scheduler = torch.optim.lr_scheduler.StepLR(prepared, 1000)
    prepared.step()
    scheduler.step()
    with pytest.raises(UsageError, match="build it on the inner optimizer"):
        prepared.step()


def test_accelerate_may_prepare_the_peer_itself(dht, other_dht):
    (other, threads), options = other_dht, {"min_peers": 2}
    ours, theirs = rows(16), rows(7, seed=1)
    model, opt = plain_peer(dht, 4, batch_size=2 * BATCH, **options)
    twin, twin_opt = plain_peer(other, 4, **options)
    done = threads.submit(train, twin, twin_opt, batches(theirs), 4)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, prepared = accelerator.prepare(model, opt)
    for batch in itertools.takewhile(lambda _: opt.global_step < 4, batches(ours)):
        with accelerator.accumulate(model):
            accelerator.backward(model(**default_collate(batch))["loss"])
            prepared.step()
            prepared.zero_grad()
    done.result()
    assert torch.equal(weights(model), weights(twin))
    expected, _ = plain_torch(pairs(batches(ours, 2 * BATCH), batches(theirs)), 4)
    torch.testing.assert_close(weights(model), weights(expected))


def test_with_follow_progress_max_steps_counts_reference_steps(run):
    target = Adaptive(reference=1, largest=64, follow_progress=True)
    result = run(rows(64), 12, Synchronous(target_batch_size=target))
    assert result.optimizer.global_step < 12 <= result.step
    assert result.optimizer.state_dict()["scheduler"]["last_epoch"] == result.step


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("scaled", torch.half)])
def test_mixed_precision(run, precision, dtype):
    data = [{key: value / 2 for key, value in each.items()} for each in rows(14)]
    result = run(data, 4, accumulate=2, precision=precision, clip=0.2)
    assert result.model.dtypes == {dtype}
    expected, _ = plain_torch(batches(data, 2 * BATCH), 4, clip=0.2)
    torch.testing.assert_close(weights(result.model), weights(expected), atol=0.01, rtol=0)


def test_batches_that_overflow_move_neither_the_weights_nor_the_schedule(run, monkeypatch):
    losses = []
    monkeypatch.setattr(Optimizer, "publish", lambda _, loss: losses.append(loss))
    result = run(rows(4), 4, precision="scaled", first_scale=2.0**24)
    assert len(losses) > result.step == 4
    expected, _ = plain_torch(batches(rows(4)), 4)
    torch.testing.assert_close(weights(result.model), weights(expected), atol=0.01, rtol=0)


def test_a_callback_sees_the_swarms_step_and_can_stop_the_peer(run):
    class Stop(transformers.TrainerCallback, lightning.Callback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

        def on_train_end(self, *_, **__):
            """Both have this hook, with different arguments."""

    result = run(rows(8), 8, Synchronous(target_batch_size=8), callbacks=[Stop()])
    assert (result.step, result.optimizer.global_step) == (3, 3)
    with pytest.raises(ClosedError):
        result.optimizer.step()


@pytest.mark.parametrize(
    ("strategy", "rounds"), [(EVERY_BATCH, 6), (DiLoCo(inner_steps=2), 3)], ids=["sync", "diloco"]
)
def test_two_peers_that_overlap_stop_at_the_same_weights(run, other_dht, strategy, rounds):
    (other, threads), options = other_dht, {"min_peers": 2, "overlap": True}
    model, opt = plain_peer(other, 6, strategy, **options)
    done = threads.submit(train, model, opt, batches(rows(7, seed=1)), rounds)
    result = run(rows(10), 6, strategy, seed=1, **options)
    done.result()
    assert (result.step, opt.global_step) == (6, rounds)
    agreed = opt.state_dict()["weights"].values()
    assert torch.equal(weights(result.model), torch.cat([each.flatten() for each in agreed]))


def test_two_ranks_are_one_peer(torchrun):
    """Each rank runs the end of this file."""
    output = torchrun(__file__).finish()
    assert output.count("matches plain torch") == 4


def test_a_stream_is_read_to_its_end_before_it_starts_again(run):
    data = rows(22)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(data)

    result = run(Stream(), 2, Synchronous(target_batch_size=22))
    expected, _ = plain_torch(itertools.repeat(data), 2)
    torch.testing.assert_close(weights(result.model), weights(expected))


def test_the_loss_is_logged_and_published(run, monkeypatch):
    published = []
    monkeypatch.setattr(Optimizer, "publish", lambda _, loss: published.append(loss))
    result = run(rows(8), 3)
    _, losses = plain_torch(batches(rows(8)), 3)
    assert published == list(result.losses.values()) == pytest.approx(losses)


def test_an_observer_sees_the_name_and_the_loss(run, other_dht):
    (other, threads), bulletins = other_dht, queue.Queue()
    model, opt = plain_peer(other, 2, min_peers=2)

    def train_until_seen():
        """The adapter cannot finish its second step, and leave, before we join that."""
        with opt:
            for batch in rows(4), rows(4, seed=1):
                model(**default_collate(batch))["loss"].backward()
                opt.step(batch_size=BATCH)
                opt.zero_grad()
                while opt.global_step == 1 and not (seen := bulletins.get(timeout=60)).values:
                    pass
        return seen

    with DHT(other.addresses) as third, ProgressTracker(third, "run", on_bulletin=bulletins.put):
        done = threads.submit(train_until_seen)
        result = run(rows(8), 2, min_peers=2)
    assert done.result().name == "adapter"
    assert done.result().values == {"loss": pytest.approx(result.losses[1])}


def test_a_run_without_max_steps_is_refused(run):
    with pytest.raises(UsageError, match="set max_steps"):
        run(rows(8), -1)


def test_transformers_logs_the_mean_loss_and_the_rate_that_a_step_used(dht, tmp_path):
    data = rows(12)
    result = with_transformers(Setup(dht, tmp_path, data, 4, Synchronous(target_batch_size=12)))
    _, losses = plain_torch(itertools.repeat(data), 4)
    *logs, last = result.trainer.state.log_history
    assert [each["loss"] for each in logs] == pytest.approx(losses)
    assert [each["learning_rate"] for each in logs] == [LR, LR * 0.75, LR * 0.5, LR * 0.25]
    assert last["train_loss"] == pytest.approx(sum(losses) / 4)
    assert last["train_samples_per_second"] * last["train_runtime"] == pytest.approx(48, rel=0.02)


def test_transformers_resumes_at_its_own_place_in_the_data(dht, tmp_path):
    options = {"data": rows(20), "steps": 6, "strategy": Synchronous(target_batch_size=8)}
    whole = with_transformers(Setup(dht, tmp_path / "a", **options, save_every=4))
    options |= {"resume": whole.checkpoints[4], "run_id": "again"}
    resumed = with_transformers(Setup(dht, tmp_path / "b", **options))
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_lone_peer_trains_a_language_model_as_the_stock_trainer_does(dht, tmp_path):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, **sizes))
    model, tokens = copy.deepcopy(stock), torch.randint(16, (14, 6))
    data = {"train_dataset": [{"input_ids": each, "labels": each} for each in tokens]}
    data["eval_dataset"] = data["train_dataset"]
    arguments = hf_arguments(
        tmp_path,
        max_steps=6,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        warmup_steps=2,
        max_grad_norm=0.1,
        data_seed=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        logging_steps=2,
        load_best_model_at_end=True,
    )
    expected = transformers.Trainer(stock, arguments, **data)
    expected.train()
    trainer = PeerTrainer(
        model, arguments, **data, dht=dht, run_id="run", strategy=EVERY_BATCH, keep_order=True
    )
    trainer.train()
    torch.testing.assert_close(weights(model), weights(stock))
    for ours, theirs in zip(trainer.state.log_history, expected.state.log_history, strict=True):
        assert ours.keys() == theirs.keys()
        for key in ours.keys() & {"step", "loss", "learning_rate", "eval_loss", "train_loss"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)
    with pytest.raises(RunFinishedError):
        trainer.train()


def with_lora(base, task="CAUSAL_LM"):
    return peft.get_peft_model(base, peft.LoraConfig(task_type=task, fan_in_fan_out=True))


def gpt2(seed=0):
    torch.manual_seed(seed)
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4096, **sizes))


def test_a_lora_checkpoint_is_small_and_resumes_exactly_on_its_base_alone(dht, tmp_path):
    def fit(name, model, kind=PeerTrainer, resume=None, **options):
        if kind is PeerTrainer:
            options |= {"dht": dht, "run_id": name, "strategy": EVERY_BATCH}
        arguments = hf_arguments(tmp_path / name, max_steps=4, save_steps=2, learning_rate=0.01)
        trainer = kind(with_lora(model), arguments, train_dataset=data, **options)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    def size(name):
        return sum(each.stat().st_size for each in (tmp_path / name / "checkpoint-4").iterdir())

    data = [{"input_ids": each, "labels": each} for each in torch.randint(256, (12, 8))]
    fit("stock", gpt2(), transformers.Trainer)
    first, saved = fit("first", gpt2()), str(tmp_path / "first/checkpoint-2")
    resumed = fit("resumed", gpt2(), resume=saved)
    assert torch.equal(weights(resumed.model), weights(first.model))
    assert len({each.peer_optimizer.state_dict()["state_digest"] for each in (first, resumed)}) == 1
    with pytest.raises(MismatchError, match=r"frozen .*wte\.weight.* from the same base"):
        fit("other", gpt2(seed=1), resume=saved)
    fit("whole", gpt2(), save_frozen=True)
    assert max(size("first"), size("resumed")) <= 3 * size("stock") < size("whole")


def test_frozen_weights_that_a_pretrained_model_lacks_are_saved(dht, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        base = transformers.GPT2ForSequenceClassification.from_pretrained(tmp_path)
        model = with_lora(base, task=None)  # Its head is new, and PEFT leaves it frozen.
        inner = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
        return model, Optimizer(inner, dht, run_id=str(seed), strategy=EVERY_BATCH, model=model)

    gpt2().save_pretrained(tmp_path)
    (first, saver), (resumed, loader) = build(0), build(1)
    saved = saver.state_dict()
    assert [n for n in saved["weights"] if "lora" not in n] == ["base_model.model.score.weight"]
    loader.load_state_dict(saved)
    assert torch.equal(weights(resumed), weights(first))


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_lightning_holds_a_peft_base_only_where_the_module_puts_it(dht, tmp_path):
    class Adapted(Module):
        def __init__(self):
            super().__init__(steps=4)
            self.strict_loading = False
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["linear"]), self)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {}

    def fit(name, **options):
        saver = ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=2, save_top_k=-1)
        peer = PeerCallback(dht, run_id=name, strategy=EVERY_BATCH, keep_order=True)
        trainer = lightning_trainer([saver, peer], max_steps=4)
        trainer.fit(module := Adapted(), DataLoader(rows(8), BATCH), **options)
        return weights(module)

    first, path = fit("first"), tmp_path / "first/step=2.ckpt"
    [saved] = torch.load(path, weights_only=True)["optimizer_states"]
    assert list(saved["base"]) == ["linear.base_layer.weight", "linear.base_layer.bias"]
    assert torch.equal(fit("resumed", ckpt_path=path), first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"optim": "lomo"}, "optim='lomo' changes the weights"),
    ],
)
def test_transformers_refuses(dht, tmp_path, options, message):
    arguments = hf_arguments(tmp_path, max_steps=1, **options)
    data = {"train_dataset": rows(4), "eval_dataset": rows(4)}
    with pytest.raises(UsageError, match=message):
        PeerTrainer(Net(), arguments, **data, dht=dht, run_id="run", strategy=EVERY_BATCH).train()


class Clipping(Module):
    def configure_gradient_clipping(self, *arguments, **options):
        pass


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (lambda: Module(interval="epoch"), {}, '"interval": "step"'),
        (Module, {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "only by norm"),
        (Clipping, {}, r"Clipping.configure_gradient_clipping\(\)"),
    ],
)
def test_lightning_refuses(dht, module, options, message):
    peer = PeerCallback(dht, run_id="run", strategy=EVERY_BATCH)
    with pytest.raises(UsageError, match=message):
        lightning_trainer([peer], max_steps=1, **options).fit(module(), DataLoader(rows(4)))


def test_lightning_refuses_ranks_that_are_forked(dht):
    peer = PeerCallback(dht, run_id="run", strategy=EVERY_BATCH)
    trainer = lightning_trainer([peer], max_steps=1, strategy="ddp_fork", devices=2)
    with pytest.raises(UsageError, match="does not survive a fork"):
        peer.on_fit_start(trainer, Module())


def test_count_samples_can_be_overridden_and_an_error_leaves_the_run(dht):
    class Tokens(PeerCallback):
        def count_samples(self, batch):
            return batch["x"].numel() if len(batch["x"]) == BATCH else super().count_samples("text")

    peer = Tokens(dht, run_id="run", strategy=EVERY_BATCH)
    with pytest.raises(UsageError, match="of type str holds no tensor"):
        lightning_trainer([peer], max_steps=2).fit(Module(), DataLoader(rows(5), BATCH))
    assert list(peer.peer_optimizer.last_round.weights.values()) == [3 * BATCH]
    with pytest.raises(ClosedError):
        peer.peer_optimizer.step()


def test_the_package_needs_no_extra_and_an_adapter_names_the_missing_one():
    program = """
import importlib, sys
sys.modules.update(accelerate=None, lightning=None, transformers=None)
import peergrad.optim
for name in "lightning", "transformers":
    try:
        importlib.import_module(f"peergrad.optim.{name}")
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "pip install 'peergrad-optim[lightning]'" in output
    assert "pip install 'peergrad-optim[transformers]'" in output


if __name__ == "__main__":
    gc.freeze()  # Each run has the collector search all other objects.
    for adapter in with_transformers, with_lightning:
        with DHT() if os.environ["RANK"] == "0" else contextlib.nullcontext() as own:
            folder, strategy = Path(adapter.__name__), Synchronous(target_batch_size=32)
            setup = Setup(own, folder, rows(32), 4, strategy, accumulate=2, save_every=2)
            whole = adapter(setup)
            torch.distributed.barrier()
            middle = next(path for path in folder.iterdir() if path.stem.endswith("2"))
            setup = replace(setup, folder=folder / "resumed", resume=middle, seed=1, run_id="again")
            resumed = adapter(setup)
        expected, _ = plain_torch(itertools.repeat(setup.data), 4)
        for result in whole, resumed:
            torch.testing.assert_close(weights(result.model), weights(expected))
            assert (result.step, result.optimizer.status().total_samples) == (4, 4 * 32)
        print(adapter.__name__, "matches plain torch", flush=True)
    # torch aborts if a gloo thread frees a collective's tensors while the interpreter shuts down.
    os._exit(0)
