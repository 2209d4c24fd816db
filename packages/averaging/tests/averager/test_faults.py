"""The four guarantees of docs/internals/rounds.md hold under enumerated and random faults."""

import asyncio
import contextlib
import contextvars
import logging
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from peergrad.averaging import (
    AsyncAverager,
    ErrorFeedback,
    FixedPeers,
    Int8,
    NoContributorsError,
    RoundTimeoutError,
    TopK,
)
from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._averager._limits import AveragerLimits
from peergrad.averaging._averager._session import COMMIT_CHANNEL
from peergrad.averaging._commit._commit import Commit, RoundVerdict
from peergrad.averaging._membership._wire_pb2 import Frame
from peergrad.p2p import Identity
from peergrad.p2p.testing import Simulation
from peergrad.utils import ClosedError

DEFAULT_SEEDS = range(200)
# Of the default seeds, the others are left to the large run.
QUICK_SEEDS = range(25)
SEEDS_PER_BATCH = 25
# These once gave rare runs, such as a member that commits and freezes before it can say so.
REGRESSION_SEEDS = [3219, 3862, 4608]
# A run takes the codec of its seed's remainder of seven.
CODECS = {0: Int8(), 3: TopK(k=32, block_size=256)}


@dataclass
class Call:
    peer: "Peer"
    weight: int
    before: torch.Tensor
    tensor: torch.Tensor
    buffers_before: list[torch.Tensor]
    buffers: list[torch.Tensor]
    changed: list[int]
    corrected: torch.Tensor | None = None
    """With a codec, it is `before` plus the error that the peer should be carrying."""
    result: object = None


def same(one, other):
    return torch.equal(one.nan_to_num(-1), other.nan_to_num(-1))


def is_commit_message(write):
    if not write.protocol.startswith("/peergrad/averaging/") or b"/multistream/" in write.data:
        return False
    length_bytes = next(index for index, byte in enumerate(write.data, 1) if byte < 0x80)
    return Frame.FromString(write.data[length_bytes:]).channel == COMMIT_CHANNEL


class Peer:
    def __init__(self, world, offload_delay):
        self.world, random = world, world.sim.random
        self.host = world.sim.add_host(
            delay=random.uniform(0.001, 0.02), jitter=0.01, offload_delay=offload_delay
        )
        self.identity = Identity(random=random)
        self.id = self.identity.peer_id
        self.averager = self.task = None
        self.writes = 0
        self.is_gone = False
        self.thawed_at = -math.inf
        self.feedback, self.error, self.error_weight = ErrorFeedback(), torch.zeros(1024), 0

    async def start(self):
        node = await self.host.start_node(identity=self.identity, listen="0.0.0.0:1")
        addresses = [f"/ip4/{peer.host.ip}/tcp/1/p2p/{peer.id}" for peer in self.world.peers]
        self.averager = await AsyncAverager(
            FixedPeers(node, addresses), "x", limits=self.world.limits
        ).start()

    async def average(self, weight=1, poisoned=False, **options):
        calls = self.world.calls
        values = torch.arange(1024.0).mul_(len(calls) + 1).remainder_(101)
        buffers, changed = [], []
        if self.world.has_buffers:
            buffers = [values[:600] + 1, values[:3] + 2, values[:600].long()]
            changed = [[0, 1, 2], [0], [2], [], [1, 2]][len(calls) % 5]
        if poisoned:
            (buffers[0] if buffers else values)[-1] = math.nan
        copies = [buffer.clone() for buffer in buffers]
        calls.append(call := Call(self, weight, values, values.clone(), buffers, copies, changed))
        options |= {"buffers": call.buffers, "changed": changed}
        if codec := self.world.codec:
            options |= {"codec": codec, "error_feedback": self.feedback}
            call.corrected = self.error * (self.error_weight / (weight or 1)) + values
        self.task = asyncio.create_task(
            self.averager.average([call.tensor], weight=weight, metadata=len(calls) - 1, **options)
        )
        await asyncio.wait([self.task])
        if not self.task.cancelled():
            with contextlib.suppress(RoundTimeoutError, NoContributorsError, ClosedError):
                call.result = self.task.result()
        if codec:
            self._check_feedback(call)
        return call.result

    def _check_feedback(self, call):
        if call.result is not None and call.result.weights.get(self.id):
            self.error = call.corrected - self.world.as_sent(call)
            self.error_weight = call.weight
        carried = self.feedback.errors.get(0, torch.zeros(1024))
        assert self.is_gone or torch.equal(carried, self.error), "G1: the wrong error is carried"

    def crash(self):
        self.is_gone = True
        self.host.crash()


class WatchedCommit(Commit):
    """Tells the world of itself, and of whom each lost link puts outside the third guarantee."""

    def __init__(self, world, round_id, members, us, send):
        super().__init__(round_id, members, us, send)
        self.members = {peer.id: peer for peer in world.peers if peer.id in members}
        self.peer, self.began_at = self.members[us], world.sim.now
        self.suspected = world.suspected[round_id]
        world.commits[round_id][us] = self

    def lose(self, lost):
        if self.verdict is None and (other := self.members.get(lost)):
            if self.peer.thawed_at >= self.began_at:
                self.suspected |= {self.peer.id}
            elif other.is_gone or other.host.frozen:
                self.suspected |= {lost}
            else:
                self.suspected |= {lost, self.peer.id}
        super().lose(lost)


class World:
    """Records its peers' calls and commits, and has a hook before each message that one writes."""

    def __init__(self, seed, size, patch, has_buffers, codec=None, offload_delay=0, whole=False):
        """With `whole`, tensors that have no buffers and no codec travel in the headers."""
        all_reduce = AllReduceLimits() if whole else AllReduceLimits(max_whole_members=0)
        self.limits = AveragerLimits(all_reduce=all_reduce)
        self.sim, self.has_buffers, self.codec = Simulation(seed=seed), has_buffers, codec
        peers = [Peer(self, offload_delay) for _ in range(size)]
        self.peers = sorted(peers, key=lambda peer: peer.id)
        self.calls, self.commits, self.suspected = [], defaultdict(dict), defaultdict(set)
        self.before_write = lambda peer, write: None
        self._by_host = {peer.host: peer for peer in peers}
        self.sim.watch_writes(before=self._note_write)
        patch.setattr("peergrad.averaging._commit._table.Commit", partial(WatchedCommit, self))

    def _note_write(self, write):
        peer = self._by_host[write.sender]
        peer.writes += 1
        self.before_write(peer, write)

    def as_sent(self, call):
        if self.codec is None:
            return call.before
        return self.codec.decode(self.codec.encode(call.corrected), [1024], torch.float32)

    def check_safety(self):
        rounds = {}
        for call in self.calls:
            if call.result is not None:
                self._check_whole_mean(call)
                self._check_buffers(call)
                first = rounds.setdefault(call.result.id, call)
                assert call.result == first.result, "G2: one round, two results"
                assert torch.equal(call.tensor, first.tensor), "G2: one round, different bytes"
            elif not call.peer.is_gone:
                now, before = [call.tensor, *call.buffers], [call.before, *call.buffers_before]
                assert all(map(same, now, before)), "G1: a call that raised changed its inputs"
        for round_id, call in rounds.items():
            self._check_agreement(round_id, call.result)

    def _check_whole_mean(self, call):
        inputs = {peer: self.calls[call.result.metadata[peer]] for peer in call.result.weights}
        assert call.result.weights == {peer: each.weight for peer, each in inputs.items()}
        total = sum(each.weight * self.as_sent(each) for each in inputs.values() if each.weight)
        mean = total / sum(call.result.weights.values())
        allowed = 0
        if self.codec:  # A dense codec rounds the mean too.
            allowed = mean.abs().max() * (1e-6 if self.codec.is_sparse else 1 / 250)
        is_mean = (call.tensor - mean).abs().max() <= allowed
        assert is_mean, "G1: not the mean of the named contributors"
        assert all(call.result.excluded.values()), "G4: an exclusion has no reason"

    def _check_buffers(self, call):
        weights = call.result.weights
        inputs = [self.calls[call.result.metadata[peer]] for peer in weights if weights[peer]]
        changed = {index for each in inputs for index in each.changed}
        assert call.result.changed == tuple(sorted(changed)), "G1: other buffers travelled"
        for index, buffer in enumerate(call.buffers):
            if index not in changed:
                expected = call.buffers_before[index]
            elif buffer.is_floating_point():
                total = sum(each.weight * each.buffers_before[index] for each in inputs)
                expected = total / sum(weights.values())
            else:
                expected = torch.stack([each.buffers_before[index] for each in inputs]).amax(0)
            assert same(buffer, expected), "G1: a buffer is not that of the named contributors"

    def _check_agreement(self, round_id, result):
        verdicts = {peer: commit.verdict for peer, commit in self.commits[round_id].items()}
        committed = [peer for peer, verdict in verdicts.items() if verdict and verdict.committed]
        assert committed != [next(iter(result.metadata))], "G3: the leader committed alone"
        results = [self.calls[index] for index in result.metadata.values()]
        trusted = [call for call in results if call.peer.id not in self.suspected[round_id]]
        returned = {call.result.id for call in trusted if call.result is not None}
        assert round_id not in returned or len(returned) == 1, "G3: the unsuspected disagree"


def run_with_one_fault(size, kind, victim_rank, fault, at_write):
    """Returns how many messages the victim wrote."""
    with pytest.MonkeyPatch.context() as patch:
        world = World(size, size, patch, kind == "buffers", whole=kind == "whole")
        victim = world.peers[victim_rank]
        survivors = [peer for peer in world.peers if peer is not victim]

        def strike(peer, _):
            if peer is victim and peer.writes == at_write:
                victim.crash() if fault == "crash" else victim.host.freeze()

        async def main():
            await asyncio.gather(*(peer.start() for peer in world.peers))
            await asyncio.sleep(0.5)
            if kind == "whole":  # From the second round on, values leave before the group forms.
                await asyncio.gather(*(peer.host.spawn(peer.average()) for peer in world.peers))
                await asyncio.sleep(0.5)
            victim.writes, world.before_write, started_at = 0, strike, world.sim.now
            doomed = victim.host.spawn(victim.average(weight=3, timeout=20))
            calls = [peer.host.spawn(peer.average(timeout=20)) for peer in survivors]
            results = await asyncio.gather(*calls)
            assert world.sim.now - started_at < (1.2 if fault == "crash" else 6.5), "G4: too slow"
            assert results[0].weights.keys() >= {peer.id for peer in survivors}, "G4: left out"
            assert all(result == results[0] for result in results), "G3: the survivors disagree"
            await asyncio.sleep(0.1)  # The victim's last messages come after the others return.
            if fault == "freeze":
                victim.thawed_at = world.sim.now
                victim.host.thaw()
                await asyncio.sleep(1)
                victim.task.cancel()
                await doomed
            await asyncio.sleep(0.1)
            world.check_safety()
            return victim.writes

        return world.sim.run(main())


@pytest.mark.large_after_first
@pytest.mark.parametrize("fault", ["crash", "freeze"])
@pytest.mark.parametrize(
    ("size", "kind", "victim"),
    [
        (3, "sharded", 0),
        (3, "sharded", 1),
        (3, "whole", 0),
        (3, "whole", 1),
        pytest.param(3, "sharded", 2, marks=pytest.mark.large),
        *(pytest.param(4, "sharded", rank, marks=pytest.mark.large) for rank in range(4)),
        *(pytest.param(4, "whole", rank, marks=pytest.mark.large) for rank in range(4)),
        *(pytest.param(3, "buffers", rank, marks=pytest.mark.large) for rank in range(3)),
    ],
)
def test_a_fault_of_each_member_at_each_message(size, kind, victim, fault):
    messages = run_with_one_fault(size, kind, victim, "crash", at_write=None)
    assert messages >= (4 if kind == "whole" else 9) * (size - 1)
    for at_write in range(1, messages + 1):
        try:
            run_with_one_fault(size, kind, victim, fault, at_write)
        except AssertionError as error:
            raise AssertionError(f"at message {at_write}: {error}") from error


class Chaos:
    """Faults strike just before a message is written, and most often one of the commit."""

    FAULTS = ("crash", "freeze", "cancel", "leave", "reset", "one way", "link", "partition")

    def __init__(self, world):
        self.world, self.sim, self.random = world, world.sim, world.sim.random
        self.faults_left, self.chance, self.min_alive = 0, 0.0, 2
        self.struck = Counter()
        self.commit_messages = 0
        self.background = []

    def maybe_strike(self, peer, write):
        is_commit = is_commit_message(write)
        self.commit_messages += is_commit
        if self.faults_left and self.random.random() < (0.3 if is_commit else self.chance):
            self.faults_left -= 1
            self.strike(peer, self.random.choice(self.FAULTS))

    def strike(self, peer, fault):
        others = [each for each in self.world.peers if each is not peer]
        other, pause = self.random.choice(others), self.random.choice([0.1, 2, 6])
        alive = sum(not each.is_gone for each in others)
        if fault in ("crash", "leave") and alive < self.min_alive:
            fault = "freeze"
        self.struck[fault] += 1
        if fault == "crash":
            peer.crash()
        elif fault == "leave" and peer.averager:
            peer.is_gone = True
            self.background.append(peer.host.spawn(peer.averager.close()))
        elif fault == "freeze":
            peer.host.freeze()
            self.later(pause, self.thaw, peer)
        elif fault == "cancel" and peer.task:
            peer.task.cancel()
        elif fault == "reset":
            peer.host.reset_connections(other.host)
        elif fault == "one way":
            self.sim.block(*self.random.sample([peer.host, other.host], 2))
        elif fault in ("link", "partition"):
            far = [other] if fault == "link" else others
            self.sim.partition([peer.host], [each.host for each in far])
        if fault in ("one way", "link", "partition"):
            self.later(pause, self.sim.heal)

    def thaw(self, peer):
        peer.thawed_at = self.sim.now
        peer.host.thaw()

    def later(self, seconds, action, *arguments):
        loop = asyncio.get_running_loop()
        loop.call_later(seconds, action, *arguments, context=contextvars.Context())

    async def live(self, peer, joins_late):
        random = self.random
        await asyncio.sleep(random.uniform(0, 0.6) if joins_late else 0)
        with contextlib.suppress(ClosedError):  # It crashed first, and the simulation has ended.
            if peer.averager is None:
                await peer.start()
        for _ in range(1 if joins_late else 2):
            if not peer.is_gone:
                weight, poisoned = random.choice([0, 1, 1, 2, 5]), random.random() < 0.05
                await peer.average(weight, poisoned, patience=1, timeout=random.choice([0.3, 7, 7]))

    async def run(self, episodes):
        self.world.before_write = self.maybe_strike
        for left in reversed(range(episodes)):
            self.min_alive = 3 if left else 2  # A pair has too few ways to fail to spend long on.
            await self.suffer()
            await self.recover()
        self.world.check_safety()

    async def suffer(self):
        self.faults_left = self.random.randint(1, 4)
        self.chance = self.random.choice([0.002, 0.02])
        alive = [peer for peer in self.world.peers if not peer.is_gone]
        late = self.random.choice([None, self.random.choice(alive)])
        lives = {peer: peer.host.spawn(self.live(peer, peer is late)) for peer in alive}
        while not all(life.done() or peer.is_gone for peer, life in lives.items()):
            await asyncio.wait(lives.values(), timeout=0.2)
        for life in filter(asyncio.Task.done, lives.values()):
            life.result()

    async def recover(self):
        self.faults_left = 0
        self.sim.heal()
        alive = [peer for peer in self.world.peers if not peer.is_gone]
        for peer in alive:
            if peer.host.frozen:
                self.thaw(peer)
        async with asyncio.timeout(60):
            while True:  # Links take a moment to come back, and rounds go on meanwhile.
                calls = [peer.host.spawn(peer.average(timeout=10)) for peer in alive]
                results = await asyncio.gather(*calls)
                if results[0] and results[0].weights.keys() == {peer.id for peer in alive}:
                    break
                await asyncio.sleep(1)


def run_chaos(seed, codec=None, episodes=1):
    with pytest.MonkeyPatch.context() as patch:
        size = [3, 3, 4, 3, 4, 3, 3, 5][seed % 8]
        # A delay of about a round lets faults fall while a worker thread prepares or applies.
        offload_delay = 0.1 if seed % 3 == 0 else 0
        whole = seed % 11 < 5
        chaos = Chaos(World(seed, size, patch, seed % 5 < 2, codec, offload_delay, whole))
        chaos.sim.run(chaos.run(episodes))
    assert chaos.commit_messages, "no fault was aimed at the commit"
    return chaos.struck + Counter(rounds=len(chaos.world.commits))


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        seeds = range(*map(int, metafunc.config.getoption("--seeds").split(":")))
        batches = [pytest.param(REGRESSION_SEEDS, id="regressions")]
        for start in range(0, len(seeds), SEEDS_PER_BATCH):
            batch = seeds[start : start + SEEDS_PER_BATCH]
            is_large = seeds == DEFAULT_SEEDS and batch.start not in QUICK_SEEDS
            marks = [pytest.mark.large] * is_large
            batches.append(pytest.param(batch, id=f"{batch.start}:{batch.stop}", marks=marks))
        metafunc.parametrize("seeds", batches)


def test_random_faults_break_no_guarantee_and_progress_follows_healing(seeds, caplog, request):
    caplog.set_level(logging.ERROR)
    counts, failures = Counter(), {}
    episodes = 1 if seeds is REGRESSION_SEEDS else request.config.getoption("--episodes")
    for seed in seeds:
        try:
            counts += run_chaos(seed, CODECS.get(seed % 7), episodes)
            assert not caplog.records, caplog.text
        except Exception as error:
            failures[seed] = repr(error)
            print(f"seed {seed} failed: {error!r}; repeat it with --seeds {seed}:{seed + 1}")
        caplog.clear()
    print(dict(counts))
    assert failures == {}
    if seeds == DEFAULT_SEEDS[:SEEDS_PER_BATCH]:  # Any one batch may miss a kind by chance.
        assert counts.keys() == {*Chaos.FAULTS, "rounds"}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.large
def test_a_group_that_lives_through_many_episodes_of_faults_keeps_the_guarantees(seed):
    assert run_chaos(seed, CODECS.get(seed), episodes=10)["rounds"] >= 10


def commit_without_an_acknowledgement(commit, propose=Commit._propose_if_complete):
    propose(commit)
    if commit._proposed:
        commit._decide(RoundVerdict(committed=True))


def abort_without_asking_the_others(commit):
    commit._decide(RoundVerdict(committed=False, reason="the leader was lost"))


def commit_on_reporting(commit, digest, finish=Commit.finish):
    finish(commit, digest)
    if commit.verdict is None:
        commit._decide(RoundVerdict(committed=True))


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    ("method", "broken", "likely_seed"),
    [
        ("_propose_if_complete", commit_without_an_acknowledgement, 12),
        # Only one run in hundreds shows it, so finding a new seed takes a minute.
        pytest.param(
            "_follow_successor", abort_without_asking_the_others, 191, marks=pytest.mark.large
        ),
        ("finish", commit_on_reporting, 7),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
@pytest.mark.large
def test_the_simulation_catches_a_broken_commit(monkeypatch, method, broken, likely_seed):
    """A change to the protocol moves the faults. If this gets slow, `-rP` shows the new seed."""
    monkeypatch.setattr(Commit, method, broken)
    with pytest.raises(AssertionError, match="G3") as caught:
        list(map(run_chaos, [likely_seed, *range(1000)]))
    print(*caught.value.__notes__)
