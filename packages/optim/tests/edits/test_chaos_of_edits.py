"""Seeded swarms whose loops edit their weights, through joins, pauses, kills and partitions."""

import asyncio
import itertools
from contextlib import suppress
from functools import partial

import pytest
import torch

from peergrad.averaging import DeclinedError, NoContributorsError
from peergrad.optim import DiLoCo, PowerSGD, Synchronous
from peergrad.optim._state._tree import digest_of_tree
from peergrad.optim._step._limits import StepLimits
from peergrad.utils import NetworkError, UsageError

SYNCHRONOUS = Synchronous(target_batch_size=24)
MODES = {
    "plain": {"strategy": SYNCHRONOUS},
    "overlap": {"strategy": SYNCHRONOUS, "overlap": True},
    "bf16": {"strategy": SYNCHRONOUS, "offload": True, "dtype": torch.bfloat16},
    "powersgd": {"strategy": PowerSGD(target_batch_size=24, rank=1)},
    "diloco": {"strategy": DiLoCo(inner_steps=2)},
    "streaming": {"strategy": DiLoCo(inner_steps=4, fragments=2), "overlap": True},
}


def clamp(peer):
    peer.model[0].weight.data.clamp_(-0.1, 0.1)


def follow_step(peer):
    peer.model.ballast.data.mul_(0.9).add_(peer.step)


def shrink_and_teach(peer):
    peer.model[0].weight.data.mul_(0.95)
    peer.model.ballast.data[:4].lerp_(peer.model[0].bias.data.float(), 0.5)


# What all peers do: after each batch, after each global step, or in `on_step`.
HABITS = {
    "none": {},
    "clamp": {"batch": clamp},
    "teacher": {"step": follow_step},
    "on_step": {"on_step": shrink_and_teach},
}


class Swarm:
    FAULTS = ("kill", "freeze", "join", "join", "partition", "pause", "swap", "stray", "nan")

    def __init__(self, sim, join, options, habit, size=4):
        self.sim, self.random, self._join = sim, sim.random, join
        self.options, self.habit, self.size = options, habit, size
        self.alive, self.training, self.chores, self.states = [], {}, {}, {}
        self.last_step, self.story, self.mends = None, [], {}
        self._seeds = itertools.count()

    async def start(self):
        await self.add()
        await asyncio.gather(*(self.add() for _ in range(self.size - 1)))
        for peer in self.alive:
            self.train(peer)
        await asyncio.sleep(8)

    async def add(self):
        delay = self.random.choice([0, 0.05, 1])
        peer = await self._join(
            seed := next(self._seeds),
            host=self.sim.add_host(delay=0.005, jitter=0.005, offload_delay=delay),
            limits=StepLimits(max_inline_bytes=0),
            on_step=self.habit.get("on_step"),
            **{"width": 4, "ballast": 64, **self.options},
        )
        peer.number, peer.on_update, self.chores[peer] = seed, self.check_state, []
        self.note(peer, "joined")
        self.check_state(peer)
        self.alive.append(peer)
        return peer

    def note(self, peer, what):
        self.story.append(f"peer {peer.number} at step {peer.step}: {what}")

    def check_state(self, peer):
        """Whenever a peer would give its state away, it must be the one of that history."""
        local = peer.local
        if local.config.overlap and not local.takes_local_steps and local._expected is None:
            return  # The next round may yet make an edit of the others' part of this step.
        with suppress(DeclinedError):
            state = peer.local.source.snapshot().state
            parts = {name: digest_of_tree(each) for name, each in state["weights"].items()}
            parts |= {key: digest_of_tree(each) for key, each in state.items() if key != "weights"}
            first, known = self.states.setdefault(peer.history, (peer.number, parts))
            differing = [name for name in parts if parts[name] != known[name]]
            if differing and local.config.overlap and local.takes_local_steps:
                differing = sorted(set(differing) - self.amended_by_next_round(peer))
            assert not differing, (
                f"at step {peer.step}, peers {first} and {peer.number} differ in {differing}: "
                f"{self.story}"
            )

    def amended_by_next_round(self, peer):
        """A peer that lacks an edit which a step has followed holds that step without it."""
        logs = ([*each.applied_rounds, *each.client.donor._log.rounds] for each in self.chores)
        rounds = (each for log in logs for each in log if each.parent == peer.history)
        late = {i: patch for each in rounds for i, patch in each.patches.items() if patch[2]}
        return set(peer.local.names_in(late))

    def train(self, peer):
        async def train(size, seconds):
            while self.last_step is None or peer.step < self.last_step:
                before = peer.step
                try:
                    await peer.take_batch(size, seconds)
                except (
                    NoContributorsError
                ):  # It was cut off from the others, so its owner mends it.
                    assert peer in self.mends, self.story
                    self.mends.pop(peer)()
                    continue
                except UsageError as error:
                    if "keeps changing" not in str(error) or not self.may_be_told:
                        raise AssertionError(f"peer {peer.number}: {self.story}") from error
                if "batch" in self.habit:
                    self.habit["batch"](peer)
                if "step" in self.habit and peer.step != before:
                    self.habit["step"](peer)
                while self.chores[peer]:
                    await self.do(peer, self.chores[peer].pop())
                self.check_state(peer)

        size, seconds = self.random.choice([2, 4, 8]), self.random.uniform(0.7, 2.5)
        self.training[peer] = peer.host.spawn(train(size, seconds))

    @property
    def may_be_told(self):
        """With overlap, a joiner is told to move an edit that recurs to `on_step`."""
        return self.options.get("overlap") and bool(self.habit.keys() & {"step", "batch"})

    async def do(self, peer, chore):
        """It is what one peer's loop does between two batches."""
        weight = self.random.choice([peer.model[0].weight, peer.model.ballast]).data
        self.note(peer, f"{chore} {list(weight.shape)}")
        if chore == "pause":
            await asyncio.sleep(self.random.uniform(1, 20))
        elif chore == "swap":
            own = weight.clone()
            weight.fill_(7)
            self.check_state(peer)
            await asyncio.sleep(self.random.uniform(1, 20))
            weight.copy_(own)
        else:
            if chore == "nan":
                self.mends[peer] = partial(weight.copy_, weight.clone())
            weight.view(-1)[0] = torch.nan if chore == "nan" else self.random.uniform(-0.1, 0.1)

    async def strike(self, fault):
        victim = self.random.choice(self.alive)
        if fault == "kill":
            self.note(victim, fault)
            self.alive.remove(victim)
            victim.host.crash()
        elif fault == "freeze":
            self.note(victim, fault)
            victim.host.freeze()
            await asyncio.sleep(self.random.uniform(0.1, 15))
            victim.host.thaw()
        elif fault == "join":
            while True:  # It may be cut off from the seed or the donors. Its owner tries again.
                try:
                    return self.train(await self.add())
                except NetworkError:
                    await asyncio.sleep(5)
        elif fault == "partition":
            side = self.random.sample(self.alive, 2)
            self.note(victim, f"partition of {[peer.number for peer in side]}")
            hosts = [peer.host for peer in side]
            self.sim.partition(hosts, [host for host in self.sim.hosts if host not in hosts])
            await asyncio.sleep(self.random.uniform(1, 30))
            self.sim.heal()
        else:
            self.chores[victim].append(fault)
        return None

    async def suffer(self, faults):
        strikes = []
        for fault in self.random.sample(faults, len(faults)):
            await asyncio.sleep(self.random.uniform(0, 6))
            self.require_no_error()
            strikes.append(asyncio.create_task(self.strike(fault)))
        async with asyncio.timeout(300):
            await asyncio.gather(*strikes)

    async def converge(self):
        async with asyncio.timeout(300):
            await asyncio.sleep(20)  # The last pause or swap may still be going on.
            while not all(peer.sees_training(self.alive) for peer in self.alive):
                self.require_no_error()
                await asyncio.sleep(1)
            self.last_step = max(peer.step for peer in self.alive) + 5
            await asyncio.gather(*(self.training[peer] for peer in self.alive))
        self.require_no_error()
        for task in self.training.values():
            task.cancel()

    def require_no_error(self):
        for peer in self.alive:
            if peer in self.training and self.training[peer].done():
                self.training[peer].result()


def pytest_generate_tests(metafunc):
    first, last = map(int, metafunc.config.getoption("--seeds").split(":"))
    metafunc.parametrize("sim", range(first, first + -(-(last - first) // 200)), indirect=True)


@pytest.mark.large
@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
async def test_equal_histories_mean_equal_states_through_edits_and_faults(
    sim, join, options, habit
):
    swarm = Swarm(sim, join, options, habit)
    await swarm.start()
    await swarm.suffer(Swarm.FAULTS)
    await swarm.converge()
    # With overlap, a late peer may replay a round that the others have left unapplied.
    steps = {peer.step for peer in swarm.alive}
    assert max(steps) - min(steps) <= options.get("overlap", False), swarm.story
    assert len({peer.history for peer in swarm.alive}) == len(steps), swarm.story
