"""One loop steps two optimizers, as a GAN's does."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from peergrad.optim import DiLoCo, Synchronous


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.large)])
@pytest.mark.parametrize("strategy", [Synchronous(target_batch_size=4), DiLoCo(inner_steps=1)])
@pytest.mark.large
def test_peers_that_wait_in_different_runs_come_together(learner, wrap, strategy, overlap):
    """Each batch calls a step, and the peers take the runs in opposite orders, so they cross."""
    both_have_joined = threading.Barrier(2)

    def train(seed, order):
        dht, runs = wrap.connect(), {}
        for name in "dg":
            each = learner()
            each.generator.manual_seed(seed)
            options = {"dht": dht, "run_id": name, "strategy": strategy, "batch_size": 4}
            runs[name] = each, wrap(each, min_peers=2, overlap=overlap, **options)
        both_have_joined.wait()
        for each, opt in itertools.cycle([runs[name] for name in order]):
            each.compute_batch(4, opt.global_step)
            opt.step()
            if runs["g"][1].global_step == 10:
                break
        return runs["g"][1].state_dict(), runs["d"][1].global_step

    pool = ThreadPoolExecutor(2)
    outcomes = pool.map(train, [1, 2], ["dg", "gd"])
    pool.shutdown(wait=False)  # If the test fails, closing the peers ends their waits.
    (ours, steps), (theirs, _) = outcomes
    assert ours["history"] == theirs["history"]
    assert steps >= 5
