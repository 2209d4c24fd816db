"""All of the state reaches a joiner and a checkpoint, or the user hears of it at once."""

import asyncio
import collections
import copy
import io

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

from peergrad.optim import DiLoCo, Synchronous, load_checkpoint, save_checkpoint
from peergrad.optim._replica import _module_buffers
from peergrad.optim._state._portable import to_portable
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import MismatchError, UsageError

both_loops = pytest.mark.parametrize("strategy", [None, DiLoCo(inner_steps=4)])


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def everything_in(peer):
    with peer.local.agreed_model.hold():
        return digest_of_tree(to_portable(dict(peer.model.state_dict())))


@pytest.fixture
def go_through_a_run(join, assert_one_shared_state, tmp_path):
    """Two peers train, a third joins them, and a fourth resumes from their checkpoint."""

    async def go(**options):
        peers = [await join(seed, **options) for seed in range(2)]
        await asyncio.gather(*(peer.train(3) for peer in peers))
        peers.append(await join(2, **options))
        await asyncio.gather(*(peer.train(6) for peer in peers))
        assert len(peers[0].rounds[-1].weights) == 3
        assert not any(peer.loads for peer in peers)
        save_checkpoint(through_a_file(peers[0].peer.state_dict()), tmp_path / "saved")
        assert_one_shared_state(peers)
        for peer in peers:
            await peer.close()
        peers.append(resumed := await join(3, **options))
        await resumed.peer.load_state_dict(load_checkpoint(tmp_path / "saved"))
        assert_one_shared_state([peers[0], resumed])
        assert len(set(map(everything_in, peers))) == 1
        return peers

    return go


class Remembering(nn.Identity):
    """Its extra state changes in type and size as it sees batches."""

    def __init__(self):
        super().__init__()
        self.state = None

    def forward(self, inputs):
        count = 1 + (self.state or {"count": 0})["count"]
        self.state = {"count": count, "last": inputs.detach()[: count % 3], "dtype": inputs.dtype}
        return inputs

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.large_after_first
@both_loops
@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.large)])
async def test_extra_state_that_changes_with_each_batch(go_through_a_run, strategy, overlap):
    peers = await go_through_a_run(
        prepare=lambda peer: peer.model.append(Remembering()), strategy=strategy, overlap=overlap
    )
    assert peers[-1].model[-1].state["count"] >= 20
    assert peers[-1].model[-1].state["dtype"] is torch.float32


def test_extra_state_that_cannot_travel_is_named(learner, wrap):
    alone = learner()
    alone.model.append(module := Remembering())
    opt = wrap(alone)
    module.get_extra_state = lambda: {"log": [io.BytesIO()]}
    with pytest.raises(UsageError, match=r"3\._extra_state\['log'\]\[0\] is a BytesIO"):
        alone.train(opt, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.large)])
async def test_quantisation_observers(go_through_a_run, overlap):
    def observe(peer):
        per_channel = quantization.MovingAveragePerChannelMinMaxObserver
        peer.model.insert(1, quantization.FakeQuantize(observer=per_channel, ch_axis=1))
        peer.model.insert(2, quantization.MinMaxObserver())
        peer.model.insert(3, quantization.HistogramObserver(bins=8))
        peer.model[0].unused = quantization.MinMaxObserver()

    model = (await go_through_a_run(prepare=observe, overlap=overlap))[-1].model
    assert model[1].scale.shape == model[1].activation_post_process.min_val.shape == (16,)
    assert -10 < model[2].min_val < 0
    assert model[0].unused.min_val == torch.inf


@pytest.mark.filterwarnings("ignore")
async def test_an_observer_can_still_resize_after_a_download(join):
    def observe(peer):
        per_channel = quantization.MovingAveragePerChannelMinMaxObserver
        peer.model.insert(1, quantization.FakeQuantize(observer=per_channel, ch_axis=1))

    peers = [await join(seed, prepare=observe) for seed in range(2)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    assert peers[1].model[1].scale.shape == (16,)


@pytest.mark.parametrize("in_on_step", [False, True])
@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda model: model.register_buffer("late", torch.ones(1)), "gained late"),
        (lambda model: prune.identity(model[0], "bias"), "gained 0.bias_orig, 0.bias_mask"),
        (lambda model: setattr(model, "ballast", copy.deepcopy(model.ballast)), "replaced ballast"),
    ],
)
def test_state_that_is_added_or_replaced_is_named(learner, wrap, change, text, in_on_step):
    alone = learner(ballast=1)
    opt = wrap(alone, on_step=(lambda _: change(alone.model)) if in_on_step else None)
    if not in_on_step:
        change(alone.model)
    with pytest.raises(UsageError, match=f"the model has {text} since it joined"):
        alone.train(opt, 1)


def test_too_many_tensors_are_refused(learner, wrap, monkeypatch):
    monkeypatch.setattr("peergrad.optim._replica._replica.MAX_WEIGHTS", 3)
    with pytest.raises(UsageError, match="has 4 parameters and buffers, and the limit is 3"):
        wrap(learner())


async def test_replacements_that_do_not_fit_in_one_round_come_in_the_next(join, monkeypatch):
    def add_tables(peer):
        for name in "abc":
            peer.model.register_buffer(name, torch.zeros(0))

    monkeypatch.setattr(_module_buffers, "MAX_REPLACEMENT_BYTES", 1000)
    first, second = peers = [await join(0, prepare=add_tables) for _ in range(2)]
    first.model.a, first.model.b, first.model.c = torch.ones(3, 200)
    await asyncio.gather(*(peer.train(3) for peer in peers))
    assert [len(second.model.get_buffer(name)) for name in "abc"] == [200] * 3
    first.model.a = torch.ones(300)
    with pytest.raises(UsageError, match="a has changed in a way that has no mean, and takes 1,2"):
        await first.train(4)


async def test_a_tensor_that_a_hook_makes_for_the_state_dict(go_through_a_run):
    def derive(peer):
        def save(module, state, prefix, _):
            state[f"{prefix}salt"] = torch.tensor(module.salt)

        def load(module, state, prefix, *_):
            module.salt = state.pop(f"{prefix}salt").item()

        peer.model.salt = peer.generator.initial_seed() + 7
        peer.model.register_state_dict_post_hook(save)
        peer.model.register_load_state_dict_pre_hook(load)

    assert [peer.model.salt for peer in await go_through_a_run(prepare=derive)] == [7] * 4


class Spectral(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(8, 5, dtype=dtype))
        self.register_buffer("last", torch.zeros(5, dtype=dtype))

    def forward(self, inputs):
        spectrum = torch.fft.rfft(inputs)
        self.last.copy_(spectrum[0])
        return torch.fft.irfft(spectrum * self.filter.mean(0).conj()).float()


def add_filter(peer, dtype=torch.complex64):
    peer.model.insert(0, Spectral(dtype))
    peer.optimize_with(torch.optim.AdamW)


@pytest.mark.large
async def test_complex_weights(go_through_a_run, strategy):
    await go_through_a_run(prepare=add_filter, strategy=strategy)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
async def test_complex_weights_take_the_step_of_one_process(join, learner, dtype):
    peers = [await join(0, prepare=lambda peer: add_filter(peer, dtype)) for _ in range(2)]
    await asyncio.gather(*(peer.train(4) for peer in peers))
    add_filter(reference := learner(0), dtype)
    peers[0].assert_equals(reference.replay(peers, 4), tolerance=1e-5, buffers=False)


def train_head(peer):
    peer.model[0].requires_grad_(False)
    peer.inner = torch.optim.AdamW(peer.model[2].parameters(), lr=0.01)
    peer.scheduler = torch.optim.lr_scheduler.LambdaLR(peer.inner, lambda step: 0.97**step)


def add_body(peer):
    peer.model[0].requires_grad_(True)
    peer.inner.add_param_group({"params": peer.model[0].parameters(), "lr": 0.02})


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.large)])
async def test_a_group_that_is_added_in_mid_run(go_through_a_run, learner, strategy, overlap):
    peers = await go_through_a_run(
        prepare=train_head,
        on_step=lambda peer: peer.step == 2 and add_body(peer),
        strategy=strategy,
        overlap=overlap,
    )
    for peer in peers:
        assert [group["initial_lr"] for group in peer.inner.param_groups] == [0.01, 0.02]
        assert peer.model[0].weight.requires_grad
        assert not torch.equal(peer.model[0].weight, learner(0).model[0].weight)


@pytest.mark.large
async def test_peers_that_missed_the_group_or_were_built_with_it_get_in(
    sim, join, learner, assert_one_state
):
    def built_with_it(peer):
        train_head(peer)
        add_body(peer)

    *active, paused = peers = [await join(0, prepare=train_head, ballast=2**14) for _ in range(3)]
    await asyncio.gather(*(peer.train(2) for peer in active))
    with pytest.raises(MismatchError, match="the optimizer has 2 parameter groups, not 1"):
        await join(0, prepare=built_with_it, ballast=2**14)
    for peer in active:
        add_body(peer)
    training = [peer.train(40) for peer in active]
    await asyncio.sleep(8)
    for prepare in built_with_it, train_head:
        host = sim.add_host(bandwidth=2e4)
        peers.append(await join(1, prepare=prepare, ballast=2**14, host=host))
    await asyncio.gather(*training, *(peer.train(40) for peer in peers[2:]))
    assert_one_state(peers)
    assert paused.loads == 1
    assert any(each.is_replayed for each in peers[-1].applied_rounds)


def test_the_wrapper_adds_a_group_once_and_a_checkpoint_undoes_it(learner, wrap):
    def add(peer, opt):
        peer.model[0].requires_grad_(True)
        opt.add_param_group({"params": peer.model[0].parameters(), "lr": 0.02})

    first, second = learner(0), learner(1)
    train_head(first), train_head(second)
    early = copy.deepcopy((opt := wrap(first)).state_dict())
    add(first, opt)
    first.train(opt, 2)
    add(second, joiner := wrap(second))
    assert len(joiner.param_groups) == 2
    with pytest.raises(UsageError, match="only parameters that `model` had at the start"):
        joiner.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    joiner.close()
    opt.load_state_dict(early)
    first.train(opt, 1)
    assert (len(opt.param_groups), len(opt.state)) == (1, 2)


def test_a_checkpoint_restores_what_the_run_unfroze_but_not_what_it_was_built_with(learner, wrap):
    first, resumed = learner(0), learner(1)
    for each in first, resumed:
        each.model[0].requires_grad_(False)
    resumed.model[2].bias.requires_grad_(False)
    opt = wrap(first)
    first.model[0].weight.requires_grad_(True)
    first.train(opt, 1)
    wrap(resumed, run_id="again").load_state_dict(opt.state_dict())
    assert [each.requires_grad for each in resumed.model.parameters()] == [True, False, True, False]


class Packed(torch.Tensor):
    """Like torchao's optimizer states, it wraps codes and a scale, and supports almost nothing."""

    def __new__(cls, codes, scale, dtype):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=dtype)

    def __init__(self, codes, scale, dtype):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], [self.dtype]

    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        return cls(parts["codes"], parts["scale"], *context)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        raise NotImplementedError(function)


class Tagged(torch.Tensor):
    """It is a subclass with memory of its own, and an attribute."""


class Opaque(torch.Tensor):
    """It is a wrapper that does not say what it wraps."""

    def __new__(cls):
        return cls._make_wrapper_subclass(cls, (1,))

    __torch_dispatch__ = Packed.__torch_dispatch__


def keeping(make):
    class Keeping(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self, closure=None):
            for each in self.param_groups[0]["params"]:
                self.state[each]["kept"] = make(each.grad, self.state[each].get("kept"))
                each.sub_(each.grad, alpha=0.01)

    return Keeping


def pack(gradient, last):
    momentum = gradient if last is None else gradient + last.codes * last.scale
    scale = momentum.abs().max() / 127
    return Packed((momentum / scale).to(torch.int8), scale, gradient.dtype)


def tag(gradient, last):
    tagged = gradient.clone().as_subclass(Tagged)
    tagged.count = 1 if last is None else last.count + 1
    return tagged


def nest(gradient, last):
    assert last is None or (last["mode"], last["past"][0].dtype) == ("fast", torch.int16)
    return {"mode": "fast", "past": [(gradient * 1000).to(torch.int16)]}


@pytest.mark.large_after_first
@pytest.mark.parametrize("make", [pack, tag, nest])
async def test_optimizer_state_in_a_subclass_or_in_containers(go_through_a_run, make):
    peers = await go_through_a_run(optimizer=keeping(make))
    states = [peer.inner.state[peer.model[0].weight]["kept"] for peer in peers]
    assert {type(each) for each in states} == {type(make(torch.ones(1), None))}
    assert len({digest_of_tree(to_portable(each)) for each in states}) == 1


@pytest.mark.parametrize("strategy", [Synchronous(target_batch_size=4), DiLoCo(inner_steps=100)])
@pytest.mark.parametrize(
    "value",
    [io.BytesIO(), collections.deque(), collections.namedtuple("Pair", "a")(1), Opaque(), 2**70],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.large_after_first
def test_optimizer_state_that_cannot_travel_is_named_at_once(learner, wrap, strategy, value):
    alone = learner(optimizer=keeping(lambda *_: value))
    opt = wrap(alone, strategy=strategy)
    text = rf"Keeping's state\[0\.weight\]\['kept'\] is a {type(value).__name__}"
    alone.compute_batch(4, 0)
    with pytest.raises(UsageError, match=text):
        opt.step(batch_size=4)
    with pytest.raises(UsageError, match=text):
        opt.state_dict()
