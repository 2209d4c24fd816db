"""A Lightning module that steps several optimizers by hand, against the same with no peer."""

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader

from peergrad.dht import DHT
from peergrad.optim import LocalSGD, Synchronous
from peergrad.optim.lightning import PeerCallback
from peergrad.utils import UsageError

pytestmark = [
    pytest.mark.examples,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning"),
]

DATA = torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
EVERY_BATCH = Synchronous(target_batch_size=4)


class TwoOptimizers(lightning.LightningModule):
    """`habit` has a letter for each call: Backward, Muon, SGD, Rates, and m or s to zero one."""

    def __init__(self, habit):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.habit, self.automatic_optimization = torch.nn.Linear(3, 2), habit, False

    def training_step(self, batch):
        muon, sgd = self.optimizers()
        calls = {"M": muon.step, "S": sgd.step, "m": muon.zero_grad, "s": sgd.zero_grad}
        calls["R"] = lambda: [each.step() for each in self.lr_schedulers()]
        calls["B"] = lambda: self.manual_backward(
            (self.linear(batch[:, :3]).float() - batch[:, 3:]).square().mean()
        )
        for letter in self.habit:
            calls[letter]()

    def configure_optimizers(self):
        muon = torch.optim.Muon([self.linear.weight], lr=0.1)
        sgd = torch.optim.SGD([self.linear.bias], lr=0.1, momentum=0.5)
        return [muon, sgd], [StepLR(muon, 2, 0.5), LambdaLR(sgd, lambda step: 0.9**step)]


def fit(habit, data, steps=-1, strategy=None, resume=None, **options):
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    with DHT() as dht:
        peer = strategy and PeerCallback(dht, run_id="run", strategy=strategy, keep_order=True)
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=peer,
            max_steps=steps,
            max_epochs=-1 if peer else 1,
            enable_checkpointing=False,
            **options,
        )
        trainer.fit(TwoOptimizers(habit), DataLoader(data, 4), ckpt_path=resume)
    return trainer, peer


def assert_same_weights(one, other, tolerance=0):
    states = (each.lightning_module.state_dict() for each in (one, other))
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


@pytest.mark.parametrize("habit", ["msBMSR", "BMmSsR", "BSsMmR", "BBMSmsR", "msBMSR" * 2])
def test_a_peer_alone_matches_lightning(habit):
    steps = 12 * habit.count("M")
    trainer, peer = fit(habit, DATA, steps, EVERY_BATCH)
    assert_same_weights(trainer, fit(habit, DATA)[0])
    assert trainer.global_step == steps
    assert peer.peer_optimizer.state_dict()["history"]["samples"] == 4 * steps
    assert "lr_schedulers" not in vars(trainer.lightning_module)


def test_with_local_steps_it_counts_inner_steps():
    trainer, peer = fit("msBMSR", DATA, 12, LocalSGD(inner_steps=12))
    assert_same_weights(trainer, fit("msBMSR", DATA)[0], tolerance=1e-6)
    assert (trainer.global_step, peer.peer_optimizer.global_step) == (12, 1)


def test_a_scaler_is_updated_once_for_both():
    scaler = torch.amp.GradScaler("cpu", 2.0**4, growth_interval=1)
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
    trainer, _ = fit("msBMSR", DATA, 4, EVERY_BATCH, plugins=plugins)
    assert_same_weights(trainer, fit("msBMSR", DATA[:16])[0], tolerance=0.01)
    assert scaler.get_scale() == 2.0**8


def test_it_resumes_both_optimizers_and_schedulers(tmp_path):
    fit("msBMSR", DATA[:4], 3, EVERY_BATCH)[0].save_checkpoint(tmp_path / "3.ckpt")
    resumed, _ = fit("msBMSR", DATA[:4], 6, EVERY_BATCH, resume=tmp_path / "3.ckpt")
    assert_same_weights(resumed, fit("msBMSR", DATA[:4].repeat(6, 1))[0])


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        ("mBMsBSR", "steps all its optimizers together"),
        ("msBMR", "steps all its optimizers together"),
        ("msBMMSR", "steps all its optimizers together"),
        ("msBMS", "once after each step of the optimizers"),
    ],
)
def test_what_would_train_in_another_way_is_refused(habit, cause):
    with pytest.raises(UsageError, match=cause):
        fit(habit, DATA, 3, EVERY_BATCH)
