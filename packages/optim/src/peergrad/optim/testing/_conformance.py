"""Takes a strategy through all that a real run would do to it, on a simulated swarm."""

import asyncio
import io
import itertools
import logging
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from peergrad.dht import AsyncDHT
from peergrad.optim._arguments import Optimizers
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim.strategy import SampleTrigger, Strategy, StrategyError
from peergrad.optim.testing._audit import AuditingRunner
from peergrad.optim.testing._peer import SimulatedPeer
from peergrad.p2p.testing import Host, Simulation, StreamWrite
from peergrad.utils import UsageError, require_int

SHAPES = ((48, 40), (40,), (6, 4, 3, 3), ())
PEERS = 3
BATCH_SECONDS = 0.05
# Under a `SampleTrigger`, a batch claims this part of the first target, however large that is.
BATCHES_PER_TARGET = 6
# A round may take this many times the batches of the first, since a trigger may grow.
MAX_GROWTH = 200
GRADIENT_NOISE = 0.5
# It sets our seed apart from any that a strategy is likely to set.
SEED_OFFSET = 2**40

MakeOptimizer = Callable[[list[torch.nn.Parameter]], Optimizers]


@dataclass(frozen=True, kw_only=True)
class ConformanceReport:
    """This says what a strategy has come through."""

    rounds: int
    aborted_rounds: int
    """These lost a peer in the middle of their exchange, and were tried again."""
    first_loss: float
    last_loss: float
    """The loss is the weights' mean square distance from a goal, and ought to fall."""


def check_strategy(
    strategy: Strategy,
    *,
    shapes: Sequence[Sequence[int]] = SHAPES,
    optimizer: MakeOptimizer | None = None,
    seed: int = 0,
) -> ConformanceReport:
    """Raises `StrategyError`, which names the method and the fault, unless it keeps the contract.

    Three simulated peers train with it. One is killed in the middle of a round, one joins, and one
    misses rounds and replays them. The first parameter is frozen, and a new swarm resumes from a
    checkpoint, with overlap. Each call is checked against the rules of `Algorithm` by having a new
    algorithm repeat it. A codec that raises gets a plain `UsageError`.

    It runs in one process on the CPU. So it cannot see a tensor that is made on the wrong device,
    other hardware's rounding, or a value that differs between processes, as `hash()` of text does.

    Args:
        strategy: What to check. The check takes longer the more batches a round has.
        shapes: Those of the parameters, which are named `"0"`, `"1"` and so on.
        optimizer: Makes the inner optimizer of the parameters. By default it is AdamW.
        seed: It decides the gradients and the network's timing.
    """
    RunConfig(strategy)
    if optimizer is not None and not callable(optimizer):
        raise UsageError(
            "optimizer must make one for each peer, as in lambda weights: SGD(weights, lr=0.1)"
        )
    simulation = Simulation(seed=require_int("seed", seed, minimum=0))
    with torch.random.fork_rng(devices=[]), _quietly():
        torch.default_generator.manual_seed(seed + SEED_OFFSET)
        make = optimizer or partial(torch.optim.AdamW, lr=0.01, weight_decay=0)
        swarm = _Swarm(simulation, strategy, [torch.randn(tuple(each)) for each in shapes], make)
        return simulation.run(swarm.run(), max_seconds=None)


@dataclass(frozen=True, eq=False)
class _Trainer:
    """Holds a peer with its host and its weights."""

    host: Host
    peer: SimulatedPeer
    weights: torch.nn.ParameterList


class _Swarm:
    """Its peers pull their weights toward `goal`, by noisy gradients."""

    def __init__(
        self,
        simulation: Simulation,
        strategy: Strategy,
        goal: list[torch.Tensor],
        optimizer: MakeOptimizer,
    ) -> None:
        if not any(each.numel() for each in goal):
            raise UsageError("shapes must have at least one parameter with values")
        self._simulation, self._strategy = simulation, strategy
        self._goal, self._optimizer = goal, optimizer
        self._aborted: set[str] = set()
        replica = Replica(optimizer(list(weights := self._new_weights())), weights)
        trigger = AuditingRunner(strategy, replica, Ranks()).trigger
        if isinstance(trigger, SampleTrigger):
            self._batch_size = -(-trigger.samples // BATCHES_PER_TARGET)
            self._max_batches = MAX_GROWTH * BATCHES_PER_TARGET
        else:
            self._batch_size, self._max_batches = 1, MAX_GROWTH * trigger.batches

    async def run(self) -> ConformanceReport:
        self._seed = await AsyncDHT(node=await self._simulation.add_host().start_node()).start()
        trainers = [await self._join("first") for _ in range(PEERS)]
        first_loss = self._loss(trainers[0])
        await self._train(trainers, 3, "in a healthy swarm")

        victim = trainers.pop()
        self._simulation.watch_writes(after=partial(self._kill_in_exchange, victim))
        killed = victim.host.spawn(self._take_batches(victim, until=6))
        killed.add_done_callback(lambda _: killed.cancelled() or killed.exception())
        await self._train(trainers, 6, "after a peer was killed in a round")
        self._simulation.watch_writes()

        trainers.append(await self._join("first"))
        await self._train(trainers, 8, "after a peer had joined")
        await self._train(trainers[1:], 10, "while a peer was idle")
        await self._train(trainers, 11, "after a peer had replayed rounds")
        for each in trainers if self._goal[1:] else ():
            each.weights[0].requires_grad_(False)
        await self._train(trainers, 12, "after a parameter was frozen")

        torch.save(trainers[0].peer.state_dict(), file := io.BytesIO())
        resumed = [await self._join("second", overlap=True)]
        await resumed[0].peer.load_state_dict(
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        )
        resumed += [await self._join("second", overlap=True) for _ in range(PEERS - 1)]
        self._require_one_state([*trainers, *resumed], "after loading a checkpoint")
        await self._train(resumed, 15, "with overlap")
        return ConformanceReport(
            rounds=resumed[0].peer.global_step,
            aborted_rounds=len(self._aborted),
            first_loss=first_loss,
            last_loss=self._loss(resumed[0]),
        )

    async def _join(self, run_id: str, *, overlap: bool = False) -> _Trainer:
        host, weights = self._simulation.add_host(delay=0.005, jitter=0.005), self._new_weights()
        peer = SimulatedPeer(
            self._optimizer(list(weights)),
            await AsyncDHT(node=await host.start_node(self._seed.addresses)).start(),
            host=host,
            run_id=run_id,
            strategy=self._strategy,
            model=weights,
            overlap=overlap,
            _runner=AuditingRunner,
        )
        return _Trainer(host, await host.spawn(peer.start()), weights)

    async def _train(self, trainers: Sequence[_Trainer], until: int, when: str) -> None:
        await _on_hosts([(each.host, self._take_batches(each, until)) for each in trainers])
        self._require_one_state(trainers, when)

    async def _take_batches(self, trainer: _Trainer, until: int) -> None:
        peer = trainer.peer
        while (step := peer.global_step) < until:
            for count in itertools.count():
                if count == self._max_batches:
                    self._fail(f"{count:,} batches did not reach its trigger after step {step}")
                await asyncio.sleep(BATCH_SECONDS)
                for weight, goal in zip(trainer.weights, self._goal, strict=True):
                    weight.grad = weight.detach() - goal + GRADIENT_NOISE * torch.randn_like(goal)
                    weight.grad.view(-1)[1:2] = 0  # As a rare embedding's is.
                await peer.step(batch_size=self._batch_size)
                if peer.global_step != step:
                    break
            if (result := peer.last_round) is not None and result.attempts > 1:
                self._aborted.add(result.id)

    def _kill_in_exchange(self, victim: _Trainer, write: StreamWrite) -> None:
        if write.sender is victim.host and victim.peer.in_round:
            victim.host.crash()

    def _require_one_state(self, trainers: Sequence[_Trainer], when: str) -> None:
        """With overlap, a peer may have stopped a step later than the others."""
        states = {(each.peer.global_step, each.peer.shared_digest()) for each in trainers}
        if len(states) > len(dict(states)):
            self._fail(f"peers of one step hold different states {when}")

    def _fail(self, what: str) -> None:
        raise StrategyError(f"in the strategy {type(self._strategy).__name__}, {what}")

    def _new_weights(self) -> torch.nn.ParameterList:
        return torch.nn.ParameterList(0.1 * torch.randn_like(each) for each in self._goal)

    def _loss(self, trainer: _Trainer) -> float:
        pairs = zip(trainer.peer.state_dict()["weights"].values(), self._goal, strict=True)
        return float(
            torch.cat([(weight - goal).flatten() for weight, goal in pairs]).square().mean()
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """The peers would warn of the very faults that we cause. Other threads may have real peers."""
    logger, thread = logging.getLogger("peergrad.optim"), threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_anothers)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)


async def _on_hosts(calls: Sequence[tuple[Host, Coroutine[Any, Any, None]]]) -> None:
    """Raises the first error, and leaves no other unread, since that would be logged."""
    tasks = [host.spawn(call) for host, call in calls]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
