"""PowerSGD's two exchanges, and its linear algebra."""

import asyncio

import pytest
import torch

from peergrad.optim import PowerSGD
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._strategies._low_rank import exact_product, orthonormalized
from peergrad.p2p.testing._loop import current_process

STRATEGY = PowerSGD(target_batch_size=48, rank=2)


@pytest.fixture
def between_exchanges(monkeypatch):
    """Calls `action` once, when `peer` is next between the two."""

    def between_exchanges(peer, action):
        resume, actions = Contribution.resume, [action]

        def interrupted(*arguments):
            if actions and current_process.get() is peer.host._process:
                actions.pop()()
            return resume(*arguments)

        monkeypatch.setattr(Contribution, "resume", interrupted)

    return between_exchanges


async def test_only_the_factors_travel(join):
    peers = [await join(strategy=STRATEGY, width=512) for _ in range(2)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    values = 2 * (512 + 8) + 512 + 512 + 1
    assert [peer.rounds[0].bytes_sent for peer in peers] == [4 * values] * 2


@pytest.mark.parametrize("fault", ["crash", "freeze"])
async def test_a_peer_that_is_lost_between_the_exchanges_is_not_counted(
    join, between_exchanges, assert_one_state, fault
):
    *survivors, victim = peers = [await join(seed, strategy=STRATEGY) for seed in range(3)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    between_exchanges(victim, getattr(victim.host, fault))
    doomed = victim.train(2)
    await asyncio.gather(*(peer.train(3) for peer in survivors))
    assert_one_state(survivors)
    assert survivors[0].rounds[1].weights.keys() == {peer.id for peer in survivors}
    assert victim.step == 1
    victim.host.crash()
    doomed.cancel()


async def test_a_first_exchange_with_no_second_changes_nothing_and_is_made_again(
    join, between_exchanges, assert_one_state
):
    survivor, victim = peers = [await join(strategy=STRATEGY, min_peers=2) for _ in range(2)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    between_exchanges(victim, victim.host.crash)
    before, training, doomed = survivor.shared_digest, survivor.train(3), victim.train(3)
    await asyncio.sleep(60)
    assert (survivor.step, survivor.shared_digest) == (1, before)
    late = await join(1, strategy=STRATEGY, min_peers=2)
    await asyncio.gather(training, late.train(3))
    assert_one_state([survivor, late])
    assert survivor.rounds[1].weights[survivor.id] == sum(map(len, survivor.batches[1]))
    doomed.cancel()


async def test_a_peer_that_misses_the_first_exchange_makes_no_step_of_its_own(
    sim, join, until, assert_one_state
):
    options = {"strategy": STRATEGY, "width": 4000}
    peers = [
        await join(host=sim.add_host(bandwidth=2000 if i else 1e6), **options) for i in range(3)
    ]
    late, *early = peers
    await asyncio.gather(*(peer.train(1) for peer in peers))
    training = [peer.train(2) for peer in early]
    await until(lambda: late.client.view.is_under_way(late.history), every=0.1)
    await asyncio.gather(*training, late.train(2))
    assert early[0].rounds[1].seconds["exchange"] > 20
    assert (late.loads, late.replays) == (0, 1)
    assert_one_state(peers)


async def test_a_matrix_whose_gradient_was_zero_is_learned_later(join):
    peer = await join(strategy=STRATEGY, optimizer=torch.optim.SGD)
    weight, before = peer.model[0].weight, peer.model[0].weight.clone()
    hook = weight.register_hook(torch.zeros_like)
    await peer.train(2)
    assert torch.equal(weight, before)
    hook.remove()
    await peer.train(3)
    assert torch.linalg.matrix_rank(weight - before, rtol=1e-3) == 2


@pytest.mark.parametrize("scale", [1e-40, 1.0, 1e37])
def test_a_basis_is_orthonormal_but_for_its_dependent_columns(scale):
    a, b = torch.randn(2, 100, generator=torch.Generator().manual_seed(0)).mul(scale)
    basis = orthonormalized(torch.stack([a, 2 * a, torch.zeros(100), b], dim=1))
    torch.testing.assert_close(basis.T @ basis, torch.diag(torch.tensor([1.0, 0, 0, 1])))


@pytest.mark.parametrize("rank", [1, 4, 100])
def test_a_product_does_not_depend_on_the_order_of_its_sums(rank):
    left, right = torch.randn(2, 50, rank, dtype=torch.float64) * torch.logspace(-9, 9, 50)[:, None]
    product = exact_product(left, right, left.device)
    assert torch.equal(product, exact_product(left.flip(1), right.flip(1), left.device))
    assert ((product - left @ right.T).abs() <= 1e-5 * (left.abs() @ right.abs().T)).all()


@pytest.mark.large
def test_autocast_around_the_step_does_not_round_the_carried_error(learner, wrap):
    """Lightning's manual optimization calls `step()` there."""
    learners = learner(), learner()
    for each, is_enabled in zip(learners, (False, True), strict=True):
        opt = wrap(each, strategy=PowerSGD(target_batch_size=4, rank=1), run_id=str(is_enabled))
        while opt.global_step < 3:
            each.compute_batch(4, opt.global_step)
            with torch.autocast("cpu", enabled=is_enabled):
                opt.step(batch_size=4)
    learners[0].assert_equals(learners[1])
