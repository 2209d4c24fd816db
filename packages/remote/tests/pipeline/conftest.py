"""Runs pipelines in virtual time, and checks every step of every stage against one process."""

import asyncio
import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from peergrad.dht import AsyncDHT
from peergrad.optim import Synchronous
from peergrad.remote._execution._randomness import seeded
from peergrad.remote._pipeline._core import AsyncPipeline
from peergrad.remote._pipeline._local._stage import LocalStage, seed_of
from peergrad.remote._pipeline._rounds._rounds import PipelineRounds
from peergrad.remote._pipeline._rules import _record

WORDS, WIDTH, IGNORED = 7, 4, -100
CPU = torch.device("cpu")


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(WORDS, WIDTH), nn.Dropout(0.2)

    def forward(self, tokens, mark):
        hidden = self.dropout(self.embedding(tokens))
        return {"hidden": hidden, "extras": {"mask": tokens > 0, "mark": mark}}


class Middle(nn.Module):
    """A mark of -1 gives NaN in the forward pass, and one of -2 only in the backward pass."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, hidden, extras):
        hidden = hidden + self.layers(hidden) * extras["mask"][..., None]
        if extras["mark"] == -1:
            hidden = hidden * torch.nan
        if extras["mark"] == -2:
            hidden = hidden + (hidden * 0).sqrt()
        return {"hidden": hidden, "extras": extras}


class Last(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(WIDTH, WORDS)

    def forward(self, hidden, extras):
        return self.head(self.dropout(hidden))


def build(kind):
    return kind().double()


def token_loss(logits, targets):
    loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return loss, (targets != IGNORED).sum()


def make_optimizer(module):
    return torch.optim.SGD(module.parameters(), lr=0.3, momentum=0.9, weight_decay=0.01)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def make_batch(number, rows=2, mark=None):
    generator = torch.Generator().manual_seed(number)
    tokens = torch.randint(WORDS, (rows, 3), generator=generator)
    targets = (tokens + 1) % WORDS
    targets[0, : number % 3] = IGNORED
    return (tokens, number if mark is None else mark), targets


class Audit:
    """Sees which batches the first stage has counted, and what each stage has made of them."""

    def __init__(self, monkeypatch):
        self.batches, self.parents, self.weights, self.records = {}, {}, [], {}
        self.plans = {}
        report, next_record, apply = PipelineRounds._report, _record.next_record, LocalStage.apply

        async def spy_on_report(rounds, attempt, stage, *rest):
            counted = {i: b.micro_batch for i, b in attempt.batches.items() if i in attempt.counted}
            self.batches.setdefault(attempt.plan.id, {}).update(counted)
            return await report(rounds, attempt, stage, *rest)

        def spy_on_record(last, plan, reports, settings):
            record = next_record(last, plan, reports, settings)
            assert self.records.setdefault(record.history, record) == record
            self.parents[record.history], self.settings = last and last.history, settings
            self.plans[record.history] = plan
            return record

        def spy_on_apply(stage, update, record):
            apply(stage, update, record)
            weights = copy.deepcopy(stage.part.module.state_dict())
            self.weights.append((record.history, stage.index, weights))

        monkeypatch.setattr(PipelineRounds, "_report", spy_on_report)
        monkeypatch.setattr(_record, "next_record", spy_on_record)
        monkeypatch.setattr(LocalStage, "apply", spy_on_apply)

    def line_of(self, history):
        line = []
        while history is not None:
            line.append(history)
            history = self.parents[history]
        return line[::-1]

    def counted_in(self, history):
        """Returns the micro-batches that have counted, in each round up to that history."""
        return [self.batches[self.records[each].id] for each in self.line_of(history)]

    def check(self):
        held = {}
        for history, stage, weights in self.weights:
            first = held.setdefault((history, stage), weights)
            assert all(map(torch.equal, first.values(), weights.values())), "replicas differ"
        for head in self.parents.keys() - self.parents.values():
            marks = [b.inputs[1] for each in self.counted_in(head) for b in each.values()]
            marks = [each for each in marks if isinstance(each, int)]
            assert len(marks) == len(set(marks)), "a batch has counted twice"
            self._check_line(self.line_of(head), held)

    def _check_line(self, line, held):
        settings = self.settings
        model = nn.ModuleList(each() for each in settings.stages)
        if not all((line[0], stage) in held for stage in range(len(model))):
            assert len(line) == 1, "a run has begun on only some of its stages"
            return
        for stage, module in enumerate(model):
            module.load_state_dict(held[line[0], stage])
        if settings.tied:
            assert torch.equal(model[-1].head.weight, model[0].embedding.weight)
            model[-1].head.weight = model[0].embedding.weight
        optimizer = settings.optimizer(model)
        scheduler = settings.scheduler(optimizer)
        for parent, history in itertools.pairwise(line):
            if batches := self.batches[self.records[history].id]:
                assert history.step == parent.step + 1
                assert history.samples - parent.samples == sum(b.rows for b in batches.values())
                loss = self._loss_of(model, batches, parent.step)
                assert self.records[history].loss == pytest.approx(loss.item(), rel=1e-5)
                loss.backward()
                if settings.max_grad_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            for stage, module in enumerate(model):
                if (history, stage) in held:  # The clipping factor has only float32's precision.
                    ours = held[history, stage]
                    torch.testing.assert_close(ours, module.state_dict(), atol=1e-5, rtol=1e-5)

    def _loss_of(self, model, batches, step):
        total = weight = 0
        for index, batch in batches.items():
            for stage, module in enumerate(model):
                with seeded(CPU, seed_of(self.settings.run_id, step, index, stage)):
                    outputs = module(**outputs) if stage else module(*batch.inputs)  # noqa: F821
            loss, count = self.settings.loss(outputs, batch.targets)
            total, weight = total + loss * count, weight + count
        return total / weight


class SimulatedReplica:
    """`seconds` is the time of each of its passes, by stage if it is a list."""

    def __init__(self, run, host, seconds):
        self.run, self.host, self.seconds = run, host, seconds
        self.passes, self.task, self.batches = 0, None, run.new_batches()

    async def compute(self, function):
        if getattr(getattr(function, "func", None), "__name__", "") in ("forward", "backward"):
            self.passes += 1
            by_stage = isinstance(self.seconds, list)
            await asyncio.sleep(self.seconds[self.core.stage] if by_stage else self.seconds)
        await asyncio.sleep(0)
        return function()

    def call(self, name, *arguments, **keywords):
        return self.spawn(getattr(self.core, name)(*arguments, **keywords))

    def spawn(self, coroutine):
        """A call that the end of the simulation cuts short is no error."""
        task = self.host.spawn(coroutine)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    def train(self, steps):
        """Goes on in the background until the run has taken so many in all."""

        async def train():
            await self.arrival
            while self.core.global_step < steps and not self.core.finished:
                await self.core.step(self.batches)

        self.task = self.spawn(train())
        return self.task

    async def close(self, timeout=0):
        await self.call("leave", timeout)
        await self.host.spawn(self.dht.node.close())

    @property
    def history(self):
        return self.core._roster.ours.history


class SimulatedRun:
    make_batch = staticmethod(make_batch)

    def __init__(self, sim, audit):
        self.sim, self.audit, self.peers, self.seed = sim, audit, [], None
        self.seed_host, self.seconds, self.delay = sim.add_host(), 0.05, 0.005
        self._numbers, self.marks = itertools.count(), {}
        self.options = {
            "run_id": "run",
            "stages": [partial(build, each) for each in (First, Middle, Last)],
            "loss": token_loss,
            "optimizer": make_optimizer,
            "scheduler": make_scheduler,
            "strategy": Synchronous(target_batch_size=8),
            "tied": [{0: "embedding.weight", -1: "head.weight"}],
            "max_grad_norm": 0.8,
        }

    @property
    def alive(self):
        return [each for each in self.peers if not (each.host.frozen or each.core.closed)]

    def new_batches(self):
        return (make_batch(number, mark=self.marks.get(number)) for number in self._numbers)

    async def join(self, host):
        if self.seed is None:
            self.seed = asyncio.ensure_future(self.seed_host.start_node())
            await AsyncDHT(node=await self.seed).start()
        return await AsyncDHT(node=await host.start_node((await self.seed).addresses)).start()

    async def add(self, stage=None, *, seconds=None, waits=True, **options):
        peer = SimulatedReplica(self, self.sim.add_host(delay=self.delay), seconds or self.seconds)
        peer.dht = await self.join(peer.host)
        peer.core = AsyncPipeline(peer.dht, peer.compute, **self.options | options, stage=stage)
        await peer.call("start")
        peer.arrival = peer.call("arrive")
        self.peers.append(peer)
        if waits:
            await peer.arrival
        return peer

    async def begin(self, *stages, **options):
        """Returns peers of these stages, which all hold the run and are about to step together."""
        peers = [await self.add(each, **options) for each in stages]
        await self.train(1)
        while len({each.history for each in peers}) > 1 or any(p.passes == 0 for p in peers):
            await self.train(max(each.core.global_step for each in peers) + 1)
        return peers

    @property
    def step(self):
        return max(each.core.global_step for each in self.alive)

    async def train(self, steps):
        """Returns once every peer that is still alive has got so far, or raises as one does."""
        for each in self.alive:
            if each.task is None or each.task.done():
                each.train(steps)
        await self.finish_training()

    async def finish_training(self):
        while pending := [p.task for p in self.alive if p.task and not p.task.done()]:
            done, _ = await asyncio.wait(pending, timeout=1, return_when=asyncio.FIRST_EXCEPTION)
            for each in done:
                each.result()

    async def until(self, condition, seconds=600):
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.01)


@pytest.fixture
def run(sim, monkeypatch):
    torch.manual_seed(0)
    return SimulatedRun(sim, Audit(monkeypatch))


@pytest.fixture
def new_run(monkeypatch):
    """For tests that need several simulations."""

    def make(sim):
        monkeypatch.undo()
        torch.manual_seed(0)
        return SimulatedRun(sim, Audit(monkeypatch))

    return make
