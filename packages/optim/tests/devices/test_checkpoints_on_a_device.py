"""Saving and loading take none of a device's memory, and leave a frozen base where it is."""

import asyncio
import io
from contextlib import contextmanager

import pytest
import torch

from peergrad.optim import DiLoCo, Synchronous, load_checkpoint, save_checkpoint
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import MismatchError
from tools.devices import BusMeter

pytestmark = pytest.mark.devices

STRATEGIES = {"synchronous": Synchronous(target_batch_size=4), "diloco": DiLoCo(inner_steps=1)}
LAYERS, WIDTH = 24, 128


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@pytest.mark.parametrize("offload", [False, True])
async def test_a_checkpoint_moves_between_a_device_and_the_cpu(
    join, strategy, device, offload, tmp_path
):
    options = {"strategy": strategy, "norm": True, "ballast": 99, "offload": offload}
    peer = await join(device=device, **options)
    await peer.train(2)
    expected = digest_of_tree(peer.peer.state_dict())
    for index, place in enumerate(["cpu", device, device]):
        save_checkpoint(saved := peer.peer.state_dict(save_frozen=False), tmp_path / str(index))
        assert list(saved["base"]) == ["ballast"]
        await peer.close()
        peer = await join(device=place, **options)
        loaded = [load_checkpoint(tmp_path / str(index)), through_a_file(saved), saved][index]
        await peer.peer.load_state_dict(loaded)
        assert digest_of_tree(peer.peer.state_dict()) == expected
    await peer.train(3)
    assert digest_of_tree(saved) == digest_of_tree(load_checkpoint(tmp_path / "2"))


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
async def test_a_frozen_base_stays_on_the_device(join, strategy, device, tmp_path):
    peer = await join(strategy=strategy, device=device, ballast=10**6)
    await peer.train(1)
    with BusMeter() as meter:
        save_checkpoint(saved := peer.peer.state_dict(save_frozen=False), tmp_path / "saved")
        await peer.peer.load_state_dict(through_a_file(saved))
        peer.model.ballast.mul_(2)
        with pytest.raises(MismatchError, match="frozen ballast"):
            await peer.peer.load_state_dict(load_checkpoint(tmp_path / "saved"))
    assert 0 < meter.to_host + meter.to_device < 0.01 * peer.model.ballast.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
async def test_nothing_of_full_size_is_added_on_the_device(
    join, strategy, device, standin, dtype, tmp_path
):
    def deepen(peer):
        for _ in range(LAYERS):
            peer.model.insert(2, torch.nn.Linear(WIDTH, WIDTH, bias=False).to(device, dtype))
        peer.optimize_with(torch.optim.AdamW)

    @contextmanager
    def adding_a_few_tensors_at_most():
        before = standin.Memory.peak = standin.Memory.used
        yield
        assert standin.Memory.peak - before < LAYERS // 3 * WIDTH**2 * dtype.itemsize

    with standin.having(defers=False):
        options = {"strategy": strategy, "width": WIDTH, "dtype": dtype, "prepare": deepen}
        await (peer := await join(device=device, **options)).train(2)
        with adding_a_few_tensors_at_most(), peer.local.agreed_model.hold():  # As `Trainer` saves.
            save_checkpoint(peer.peer.state_dict(), tmp_path / "saved")
            saved = through_a_file(peer.peer.state_dict())
        with adding_a_few_tensors_at_most():
            await peer.peer.load_state_dict(saved)
        assert digest_of_tree(peer.peer.state_dict()) == digest_of_tree(saved)


class PlainEma:
    """It keeps the very tensors that it is given, so they must come on its own device."""

    def __init__(self, model):
        self.model, self.means = model, [each.detach().clone() for each in model.parameters()]

    def update(self):
        for mean, parameter in zip(self.means, self.model.parameters(), strict=True):
            mean.lerp_(parameter, 0.5)

    def state_dict(self):
        return {"means": self.means}

    def load_state_dict(self, state):
        self.means = state["means"]


@pytest.mark.parametrize("name", STRATEGIES)
async def test_an_ema_on_a_device_reaches_joiners_and_outlasts_a_restart(
    join, name, device, tmp_path
):
    def add_ema(peer):
        peer.ema = PlainEma(peer.model)
        return {"ema": peer.ema}

    options = {"strategy": STRATEGIES[name], "device": device, "total_steps": 4}
    options |= {"shared_state": add_ema, "on_step": lambda peer: peer.ema.update()}
    first = await join(0, checkpoint_dir=tmp_path, **options)
    await first.train(2)
    await first.close()
    resumed, joiner = await join(1, checkpoint_dir=tmp_path, **options), await join(2, **options)
    assert digest_of_tree(joiner.ema.means) == digest_of_tree(first.ema.means)
    await asyncio.gather(resumed.train(), joiner.train())
    saved = load_checkpoint(tmp_path)["shared_state"]["ema"]["means"]
    assert digest_of_tree(saved) == digest_of_tree(joiner.ema.means)
