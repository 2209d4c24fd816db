"""The commit under random schedules, crashes and broken links, with no network."""

import itertools
from collections import deque
from random import Random

import pytest

from peergrad.averaging._commit._commit import Commit
from peergrad.p2p import PeerId

LINK_DOWN = None


class Round:
    """Members joined by ordered links. A broken link drops a tail of its messages, and says so."""

    def __init__(self, size, seed):
        self.random = Random(seed)
        self.ids = [PeerId(b"\x12\x20" + index.to_bytes(32)) for index in range(size)]
        self.queues = {pair: deque() for pair in itertools.permutations(self.ids, 2)}
        self.commits = {us: Commit("round", self.ids, us, self._sender(us)) for us in self.ids}
        self.unfinished = list(self.ids)
        self.finished, self.crashed, self.broken, self.suspected = (set() for _ in range(4))

    def _sender(self, us):
        def send(to, message):
            if (us, to) not in self.broken:
                self.queues[us, to].append(message)

        return send

    def step(self):
        pairs = [pair for pair, queue in self.queues.items() if queue]
        if not (choices := pairs + self.unfinished):
            return False
        choice = self.random.choice(choices)
        if choice in self.unfinished:
            self.unfinished.remove(choice)
            if choice not in self.crashed:
                self.finished.add(choice)
                self.commits[choice].finish(b"digest")
            return True
        (sender, receiver), message = choice, self.queues[choice].popleft()
        if receiver not in self.crashed:
            commit = self.commits[receiver]
            commit.lose(sender) if message is LINK_DOWN else commit.receive(sender, message)
        return True

    def cut(self, one, other):
        if (one, other) in self.broken:
            return
        if not {one, other} & self.crashed:
            self.suspected |= {one, other}
        for pair in (one, other), (other, one):
            kept = list(self.queues[pair])[: self.random.randint(0, len(self.queues[pair]))]
            self.queues[pair] = deque([*kept, LINK_DOWN])
            self.broken.add(pair)

    def crash(self, member):
        self.crashed.add(member)
        for other in self.ids:
            if other != member:
                self.cut(member, other)

    def run(self):
        while self.step():
            pass
        return {us: commit.verdict for us, commit in self.commits.items()}


@pytest.mark.parametrize("size", [1, 2, 5])
def test_with_no_fault_all_commit(size):
    for seed in range(20):
        assert all(verdict.committed for verdict in Round(size, seed).run().values())


def test_differing_digests_abort():
    world = Round(3, 0)
    world.commits[world.unfinished.pop()].finish(b"another digest")
    assert {verdict.reason for verdict in world.run().values()} == {
        "the members ended with different results"
    }


def check_a_random_run(size, seed):
    world = Round(size, seed)
    for _ in range(world.random.randint(1, 2 * size)):
        world.step()
    for _ in range(world.random.randint(1, 3)):
        for _ in range(world.random.randint(0, 2 * size)):
            world.step()
        # Faults among the first members matter most, since those coordinate.
        one = min(world.random.choices(world.ids, k=2))
        if world.random.random() < 0.5:
            world.crash(one)
        else:
            world.cut(one, world.random.choice([each for each in world.ids if each != one]))
    verdicts = world.run()
    alive = [member for member in world.ids if member not in world.crashed]
    assert all(verdicts[member] for member in alive), f"seed {seed}: a member is still in doubt"
    committed = [member for member, verdict in verdicts.items() if verdict and verdict.committed]
    assert not committed or len(world.finished) == size, f"seed {seed}: committed without all"
    assert committed != world.ids[:1], f"seed {seed}: the leader committed alone"
    outcomes = {verdicts[member].committed for member in alive if member not in world.suspected}
    assert len(outcomes) <= 1, f"seed {seed}: members that nobody lost disagree"
    return bool(committed)


@pytest.mark.large_after_first
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_members_that_nobody_lost_agree_under_any_faults(size):
    outcomes = [check_a_random_run(size, seed) for seed in range(2000)]
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9  # The faults land on both sides of the commit.
