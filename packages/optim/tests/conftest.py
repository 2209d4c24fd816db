"""Trainers on simulated hosts, and a plain PyTorch process to compare them with."""

import asyncio
import copy
import itertools
import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch

from peergrad.averaging import BySize, TopK
from peergrad.dht import DHT, AsyncDHT
from peergrad.optim import (
    Adaptive,
    AsyncProgressTracker,
    DiLoCo,
    LocalSGD,
    Optimizer,
    PowerSGD,
    Synchronous,
)
from peergrad.optim._local._local_state import Batch
from peergrad.optim._local._updates import Round
from peergrad.optim.strategy import (
    Algorithm,
    ModelUpdate,
    RoundPlan,
    SampleTrigger,
    Strategy,
    TensorSpec,
)
from peergrad.optim.testing import SimulatedPeer

# The tensors are small, and torch's idle threads would spin on the other test process's core.
torch.set_num_threads(1)


@dataclass(frozen=True)
class Careless(Strategy):
    """Its author knows nothing of devices or ranks, and changes tensors in place."""

    name = "careless"

    target_batch_size: int

    def start(self, model):
        return Normalising(model, SampleTrigger(self.target_batch_size))


class Normalising(Algorithm):
    """It has two collectives, and a shared state that could not be sharded."""

    def __init__(self, model, trigger):
        super().__init__(trigger)
        self.specs = model.specs("none", "gradient")
        self.momenta, self.rounds = {}, torch.zeros(1, device=model.device)

    def plan(self, step):
        specs, peak = [self.specs[i] for i in step.trainable], TensorSpec((1,), torch.float32)
        return RoundPlan(parameters=step.trainable, tensors=specs, earlier=[[peak]])

    def communicate(self, inputs):
        [peak] = yield [torch.stack([each.abs().max() for each in inputs.tensors]).max()[None]]
        peak.add_(1)
        yield (each / peak[0] for each in inputs.tensors)

    def apply(self, outcome):
        self.rounds += 1
        for index, mean in zip(outcome.plan.parameters, outcome.means, strict=True):
            momentum = self.momenta.setdefault(index, torch.zeros_like(mean))
            momentum.view(-1).mul_(0.5).add_(mean.mul_(outcome.earlier[0][0][0]).view(-1))
        return ModelUpdate(tensors=[(i, self.momenta[i]) for i in outcome.plan.parameters])

    def state_dict(self):
        return {"momenta": self.momenta, "rounds": self.rounds}

    def load_state_dict(self, state):
        self.momenta, self.rounds = state["momenta"], state["rounds"]


SPARSE = BySize(32, large=TopK(k=4, block_size=16))
STRATEGIES = {
    "synchronous": Synchronous(target_batch_size=32),
    "adaptive": Synchronous(target_batch_size=Adaptive(reference=32, largest=64)),
    "int8": Synchronous(target_batch_size=32, codec="int8"),
    "topk": Synchronous(target_batch_size=32, codec=SPARSE),
    "powersgd": PowerSGD(target_batch_size=32, rank=1),
    "local-sgd": LocalSGD(inner_steps=4, statistics=["exp_avg", "exp_avg_sq"]),
    "diloco": DiLoCo(inner_steps=4, codec="int4"),
    "sparseloco": DiLoCo(inner_steps=4, codec=SPARSE),
    "streaming": DiLoCo(inner_steps=8, fragments=2, codec="int8"),
    "careless": Careless(32),
}
# Between them they have one collective and two, both inner loops, and a lossy codec.
QUICK_STRATEGIES = "synchronous", "powersgd", "diloco"


class Learner:
    """A small model with its optimizer, its scheduler and a stream of batches."""

    def __init__(
        self,
        seed=0,
        width=16,
        optimizer=torch.optim.AdamW,
        norm=False,
        ballast=0,
        dtype=None,
        device="cpu",
    ):
        """`ballast` values of frozen weights make a snapshot large, and a round no larger."""
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)]
        self.model = torch.nn.Sequential(*[torch.nn.BatchNorm1d(8)] * norm, *layers).to(dtype)
        self.dtype, self.device = dtype, device
        if ballast:
            self.model.ballast = torch.nn.Parameter(torch.randn(ballast), requires_grad=False)
        self.model.to(device)
        self.optimize_with(optimizer)
        self.generator = torch.Generator().manual_seed(seed)
        self.batches = defaultdict(list)

    def optimize_with(self, optimizer):
        self.inner = optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.inner, lambda step: 0.97**step)

    def over_ranks(self, kind):
        from torch.distributed.fsdp import fully_shard  # Slow to import.

        if kind == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        else:
            shape = (torch.distributed.get_world_size(),)
            mesh = torch.distributed.init_device_mesh(torch.device(self.device).type, shape)
            fully_shard(self.model[0], mesh=mesh)
            fully_shard(self.model, mesh=mesh)
        self.optimize_with(type(self.inner))
        return self

    def loss(self, inputs):
        inputs = inputs.to(self.device, self.dtype)
        return (self.model(inputs).squeeze(1) - inputs.sum(1).sin()).square().mean()

    def backward(self, inputs):
        self.model.zero_grad()
        self.loss(inputs).backward()

    def compute_batch(self, size, step):
        self.batches[step].append(torch.randn(size, 8, generator=self.generator))
        self.backward(self.batches[step][-1])

    def train(self, opt, until, sizes=(4,)):
        for size in itertools.cycle(sizes):
            if opt.global_step >= until:
                return
            self.compute_batch(size, opt.global_step)
            opt.step(batch_size=size)
            opt.zero_grad(set_to_none=False)

    def replay(self, learners, steps):
        """Takes plain steps on all the batches that `learners` drew at each global step."""
        for step in range(steps):
            self.backward(torch.cat([batch for each in learners for batch in each.batches[step]]))
            self.inner.step()
            self.scheduler.step()
        return self

    def retrace(self, history, peers, *, overlap=False, may_begin_fresh=False):
        """Takes plain steps up to `history`, on the batches that each of its rounds counts.

        A batch must have been drawn at the weights that the step calls for, and counts only once.
        With `may_begin_fresh`, a peer that has just loaded a step may count in the very next.
        """
        known = {each.history: each for peer in peers for each in peer.applied_rounds}
        rounds = []
        while history.step:
            rounds.insert(0, known[history])
            history = rounds[0].parent
        unused = {peer.id: copy.deepcopy(peer.drawn_at) for peer in peers}
        # A peer may load a step that it has already passed, so only its first arrival matters.
        arrivals = {(p.id, each.history): each for p in peers for each in reversed(p.updates)}
        loaded = {key for key, each in arrivals.items() if not isinstance(each, Round)}
        stale = copy.deepcopy(self)
        for index, each in enumerate(rounds):
            source = stale if overlap else self
            drawn_at = rounds[max(index - overlap, 0)].parent
            self.model.zero_grad()
            stale.model.zero_grad()
            for peer, samples in each.result.weights.items():
                is_fresh = may_begin_fresh and overlap and (peer, each.parent) in loaded
                batches = unused[peer][each.parent if is_fresh else drawn_at]
                while samples:
                    # With overlap, a peer's first weights may serve two steps.
                    batch = batches.pop(0 if is_fresh or not index else -1)
                    samples -= len(batch)
                    loss = (self if is_fresh else source).loss(batch)
                    (loss * len(batch) / each.samples).backward()
            for ours, theirs in zip(self.model.parameters(), stale.model.parameters(), strict=True):
                if theirs.grad is not None:
                    ours.grad = theirs.grad if ours.grad is None else ours.grad + theirs.grad
            stale.model.load_state_dict(self.model.state_dict())
            self.inner.step()
            self.scheduler.step()
        return self

    def state(self, *, buffers=True):
        weights = {name: each.detach() for name, each in self.model.named_parameters()}
        weights |= self.shared_buffers() if buffers else {}
        moments = self.inner.state_dict()["state"]
        return copy.deepcopy([weights, moments, self.inner.param_groups[0]["lr"]])

    def shared_buffers(self):
        return dict(self.model.named_buffers())

    def assert_equals(self, other, tolerance=0, **options):
        ours, theirs = self.state(**options), other.state(**options)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, check_device=False)


class Tally(torch.nn.Module):
    """Only training on a sample moves its weights, which makes them an oracle for the loaders.

    If every sample has moved, and the run has counted as many as there are, each has counted once.
    """

    def __init__(self, epochs, length):
        super().__init__()
        self.length = length
        self.first, self.second = (torch.nn.Parameter(torch.zeros(epochs * length)) for _ in "12")

    def forward(self, epoch, indices):
        ids = epoch * self.length + torch.as_tensor(indices)
        return -(self.first[ids] + self.second[ids]).mean()

    def assert_each_once(self, samples, but=()):
        """`but` has an epoch and an index for each sample that must not have counted."""
        unmoved = (self.first + self.second == 0).nonzero().flatten().tolist()
        assert sorted(divmod(each, self.length) for each in unmoved) == sorted(but)
        assert samples == len(self.first) - len(but)


class SimulatedLearner(Learner):
    """A `SimulatedPeer` that draws its own batches, and records each update that it applies."""

    async def start(self, host, dht, *, limits, **options):
        self.host, self.dht, self.id = host, dht, dht.peer_id
        self.updates, self.drawn_at, self.on_update = [], defaultdict(list), lambda peer: None
        options |= {"model": self.model, "scheduler": self.scheduler, "_limits": limits}
        self.peer = SimulatedPeer(self.inner, dht, host=host, run_id="run", **options)
        self.local, self.driver = self.peer._local, self.peer._driver
        self.client, self.close = self.driver.service, self.peer.close
        apply = self.local.apply

        def apply_and_record(update):
            apply(update)
            self.updates.append(update)
            self.on_update(self)

        self.local.apply = apply_and_record
        await self.peer.start()
        self.first_updates = len(self.updates)
        return self

    def is_behind(self):
        return self.client.position.is_behind(self.client.view, self.host.runtime.clock())

    def sees_training(self, peers):
        """To be seen is not enough, since a slow peer may take many steps to catch up."""
        seen = self.driver.status().peers
        return all(each.id in seen and seen[each.id].activity == "training" for each in peers)

    @property
    def history(self):
        return self.local.history

    def shared_buffers(self):
        """With overlap, the model's own are ahead of the step."""
        if self.local.config.overlap:
            return self.local.replica.buffers.agreed
        return super().shared_buffers()

    @property
    def has_left(self):
        return hasattr(self, "client") and self.client.closed

    @property
    def step(self):
        return self.history.step

    @property
    def shared_digest(self):
        return self.peer.shared_digest()

    @property
    def applied_rounds(self):
        return [each for each in self.updates if isinstance(each, Round)]

    @property
    def rounds(self):
        return [each.result for each in self.applied_rounds]

    @property
    def loads(self):
        """Of snapshots, after it had joined."""
        return sum(not isinstance(each, Round) for each in self.updates[self.first_updates :])

    @property
    def replays(self):
        return sum(each.is_replayed for each in self.updates[self.first_updates :]) - self.loads

    async def drive(self, waits):
        await self.peer._drive(lambda: waits)

    async def take_batch(self, size=4, seconds=0.1, **options):
        await asyncio.sleep(seconds)
        self.compute_batch(size, self.step)
        self.drawn_at[self.history].append(self.batches[self.step][-1])
        await self.drive(self.driver.step(Batch(size, **options)))

    def train(self, until=math.inf, sizes=(4,), seconds=0.1):
        async def train():
            for size in itertools.cycle(sizes):
                if self.step >= until or self.peer.finished:
                    return
                await self.take_batch(size, seconds)

        return self.host.spawn(train())

    def help(self, until):
        async def serve():
            while self.step < until:
                await self.peer.help()

        return self.host.spawn(serve())


@pytest.fixture
def learner():
    return Learner


@pytest.fixture
def tally():
    return Tally


@pytest.fixture(
    params=[
        pytest.param(each, marks=[pytest.mark.large] * (each not in QUICK_STRATEGIES))
        for each in STRATEGIES
    ]
)
def strategy(request):
    return STRATEGIES[request.param]


@pytest.fixture
def assert_one_shared_state():
    def assert_one_shared_state(peers):
        assert len({(peer.history, peer.shared_digest) for peer in peers}) == 1

    return assert_one_shared_state


@pytest.fixture
def assert_one_state():
    def assert_one_state(peers):
        assert len({peer.history for peer in peers}) == 1
        for peer in peers:
            peer.assert_equals(peers[0])

    return assert_one_state


@pytest.fixture
def until():
    async def until(condition, every=0.01):
        """On virtual time."""
        for _ in range(int(300 / every)):
            if condition():
                return
            await asyncio.sleep(every)
        pytest.fail("it did not happen in five minutes")

    return until


@pytest.fixture
def connect(sim):
    """Starts a DHT on a new host. All find each other through one seed."""
    seed_dht = []

    async def start_seed():
        return await AsyncDHT(node=await sim.add_host().start_node()).start()

    async def connect(host):
        if not seed_dht:
            seed_dht.append(asyncio.create_task(start_seed()))
        return await AsyncDHT(node=await host.start_node((await seed_dht[0]).addresses)).start()

    return connect


@pytest.fixture
def observe(sim, connect):
    async def observe(host=None, **options):
        dht = await connect(host or sim.add_host())
        return await AsyncProgressTracker(dht, "run", **options).start()

    return observe


@pytest.fixture
def join(sim, connect):
    started = defaultdict(list)

    async def join(
        *args,
        target_batch_size=64,
        strategy=None,
        overlap=False,
        min_peers=1,
        is_helper=False,
        begins_run=True,
        max_grad_norm=None,
        offload=False,
        host=None,
        name=None,
        limits=None,
        on_step=None,
        total_steps=None,
        checkpoint_dir=None,
        shared_state=lambda peer: None,
        prepare=lambda peer: None,
        **options,
    ):
        host = host or sim.add_host(delay=0.005, jitter=0.005)
        strategy = strategy or Synchronous(target_batch_size=target_batch_size)
        peer, dht = SimulatedLearner(*args, **options), await connect(host)
        prepare(peer)
        seed = peer.generator.initial_seed()
        # Peers that share a seed have the same weights, but each needs batches of its own.
        twins = [each for each in started[seed] if not each.has_left]
        peer.generator.manual_seed(seed + 1000 * len(started[seed]) * bool(twins))
        started[seed].append(peer)
        return await host.spawn(
            peer.start(
                host,
                dht,
                strategy=strategy,
                max_grad_norm=max_grad_norm,
                overlap=overlap,
                limits=limits,
                name=name,
                min_peers=min_peers,
                is_helper=is_helper,
                begins_run=begins_run,
                offload=offload,
                total_steps=total_steps,
                checkpoint_dir=checkpoint_dir,
                shared_state=shared_state(peer),
                on_step=on_step and (lambda _: on_step(peer)),
            )
        )

    return join


@pytest.fixture
def join_apart(sim, join):
    async def join_apart(**options):
        """Two peers that each begin the run, since the first is cut off until it is not listed."""
        first, host = await join(0), sim.add_host()
        sim.partition([first.host], [each for each in sim.hosts if each is not first.host])
        second = await join(1, host=host, **options)
        sim.heal()
        await asyncio.sleep(90)
        return first, second

    return join_apart


@pytest.fixture
def wrap():
    with ExitStack() as stack:
        seed = stack.enter_context(DHT())

        def wrap(learner, target=4, wrapper=Optimizer, **options):
            defaults = {
                "optimizer": learner.inner,
                "dht": wrap.connect(),
                "run_id": "run",
                "strategy": Synchronous(target_batch_size=target),
                "model": learner.model,
                "scheduler": learner.scheduler,
            }
            peer = wrapper(**defaults | options)
            stack.callback(peer.close, timeout=0)  # A test may leave some of its peers behind.
            return peer

        wrap.connect = lambda: stack.enter_context(DHT(seed.addresses))
        wrap.seed = seed
        yield wrap
