"""A call goes to the best server, and gives the local result whichever servers fail."""

import asyncio
import copy
from collections import Counter

import pytest
import torch
from torch import nn

from peergrad.remote import NoServerError
from peergrad.utils import DeadlineError

X = torch.linspace(-1, 1, 16).view(2, 8)


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout())


def assert_is_of_one_pass(module, outputs, gradient):
    """The mask is read from the outputs, and the gradient must be that of the same mask."""
    expected = module[:2](x := X.clone().requires_grad_()) * 2 * (outputs != 0)
    torch.testing.assert_close(
        [outputs, gradient], [expected, *torch.autograd.grad(expected, x, X)]
    )


async def shares(caller, calls):
    return Counter([(await caller.ask("m", X))[1] for _ in range(calls)])


async def test_the_nearest_and_fastest_server_is_preferred(simulated):
    await simulated.serve({"m": nn.Tanh()}, delay=0.1, seconds=0.01)
    await simulated.serve({"m": nn.Tanh()}, seconds=0.5)
    best = await simulated.serve({"m": nn.Tanh()}, delay=0.01, seconds=0.01)
    assert (await shares(await simulated.caller(), 30))[best.peer_id] >= 28


async def test_a_loaded_server_is_avoided_and_calls_at_once_are_spread(simulated):
    loaded = await simulated.serve({"m": nn.Tanh(), "other": nn.Tanh()}, seconds=0.1)
    idle = await simulated.serve({"m": nn.Tanh()}, delay=0.02, seconds=0.1)
    caller, rival = await simulated.caller(), await simulated.caller()
    flood = asyncio.gather(*(rival.ask("other", X) for _ in range(100)))
    await asyncio.sleep(1)
    assert (await shares(caller, 20))[idle.peer_id] >= 19
    await flood
    await asyncio.sleep(6)
    spread = sum(await asyncio.gather(*(shares(caller, 10) for _ in range(4))), Counter())
    assert min(spread[each.peer_id] for each in (loaded, idle)) >= 12


@pytest.mark.large
@pytest.mark.parametrize(("fault", "seconds"), [("crash", 0.3), ("freeze", 6.5)])
@pytest.mark.parametrize("is_chunked", [False, True])
async def test_a_fault_at_each_message_costs_little_and_changes_nothing(
    simulated, monkeypatch, fault, seconds, is_chunked
):
    if is_chunked:
        monkeypatch.setattr("peergrad.averaging._channel._channel.MAX_INLINE_BYTES", 0)
    sim, module = simulated.sim, block()
    await simulated.serve({"m": copy.deepcopy(module)}, delay=0.015)
    for at_write in range(1, 30):
        victim, caller = await simulated.serve({"m": module}, delay=0), await simulated.caller()
        await shares(caller, 4)
        writes = []

        def strike(write, victim=victim, writes=writes, at_write=at_write):
            if write.protocol == victim._id.protocol:
                writes.append(write)
                if len(writes) == at_write:
                    getattr(victim.host, fault)()

        await asyncio.sleep(0.5)
        sim.watch_writes(before=strike)
        started_at = sim.now
        outputs, forward = await caller.forward("m", X)
        assert_is_of_one_pass(module, outputs, await caller.backward(forward, X))
        assert sim.now - started_at < seconds
        victim.host.thaw()
        victim.host.crash()
        await caller.client.close()
        if len(writes) < at_write:
            break
    # Each pass has a request and a reply, and a chunk takes two further writes.
    assert len(writes) == (12 if is_chunked else 4)


async def test_servers_whose_weights_differ_are_never_mixed(simulated, caplog):
    module = block()
    first = await simulated.serve({"m": module}, delay=0)
    await simulated.serve({"m": block()}, delay=0.05)
    await simulated.serve({"m": copy.deepcopy(module).eval()}, delay=0.05)
    caller = await simulated.caller(patience=5)
    await shares(caller, 4)
    outputs, forward = await caller.forward("m", X)
    first.host.crash()
    with pytest.raises(NoServerError, match=r"take over the backward pass.*weights are not those"):
        await caller.backward(forward, X)
    assert "differ in their weights" in caplog.text
    backward = asyncio.create_task(caller.backward(forward, X))
    await simulated.serve({"m": copy.deepcopy(module)})
    assert_is_of_one_pass(module, outputs, await backward)


async def test_a_frozen_module_that_its_owner_has_changed_is_another_module(simulated):
    await simulated.serve({"m": (module := block())})
    caller = await simulated.caller(patience=0)
    _, forward = await caller.forward("m", X)
    module.load_state_dict(block().state_dict())
    with pytest.raises(NoServerError, match="weights are not those"):
        await caller.backward(forward, X)
    outputs, forward = await caller.forward("m", X)
    assert_is_of_one_pass(module, outputs, await caller.backward(forward, X))


async def test_dropout_is_not_repeated_with_another_kind_of_generator(simulated):
    await simulated.serve({"m": block()})
    caller = await simulated.caller(patience=0)
    _, forward = await caller.forward("m", X)
    forward[0].provenance.generator = "torch 1.0 on an abacus"
    with pytest.raises(NoServerError, match="draws random numbers with torch"):
        await caller.backward(forward, X)


async def test_a_call_waits_for_a_server_only_so_long_and_a_closed_one_is_withdrawn(simulated):
    sim, caller = simulated.sim, await simulated.caller(patience=10)
    waiting = asyncio.create_task(caller.ask("m", X))
    await asyncio.sleep(5)
    server = await simulated.serve({"m": nn.Tanh()})
    await waiting
    await server.close()
    started_at = sim.now
    with pytest.raises(NoServerError, match="nobody serves 'm'; this swarm serves no module"):
        await caller.ask("m", X)
    assert 10 <= sim.now - started_at < 11


async def test_the_time_with_a_live_server_costs_no_patience(simulated):
    first = await simulated.serve({"m": nn.Tanh()}, seconds=10)
    call = asyncio.create_task((await simulated.caller(patience=2)).ask("m", X))
    await asyncio.sleep(5)
    first.host.crash()
    await asyncio.sleep(0.5)
    second = await simulated.serve({"m": nn.Tanh()})
    assert (await call)[1] == second.peer_id


async def test_a_tensor_that_is_no_buffer_sets_servers_apart_too(simulated):
    modules = [nn.Tanh(), nn.Tanh()]
    modules[0].scale, modules[1].scale = torch.ones(1), torch.zeros(1)
    servers = [await simulated.serve({"m": each}) for each in modules]
    assert len({each._modules["m"].weights for each in servers}) == 2


async def test_a_server_stays_listed_for_as_long_as_it_lives(simulated):
    server = await simulated.serve({"m": nn.Tanh()})
    await asyncio.sleep(400)
    caller = await simulated.caller(patience=0)
    await caller.ask("m", X)
    server.host.crash()
    with pytest.raises(NoServerError, match=r"no server of 'm' answers"):
        await caller.ask("m", X)
    await asyncio.sleep(100)
    with pytest.raises(NoServerError, match="nobody serves"):
        await (await simulated.caller(patience=0)).ask("m", X)


async def test_a_module_that_hangs_is_waited_for_aloud_or_until_the_timeout(simulated, caplog):
    stuck = await simulated.serve({"m": nn.Tanh()}, delay=0, seconds=200)
    other = await simulated.serve({"m": nn.Tanh()}, delay=0.05)
    caller = await simulated.caller(timeout=40)
    with pytest.raises(DeadlineError, match=f"waiting for an answer from {stuck.peer_id} at its"):
        await caller.ask("m", X)
    assert "the call of 'm' was waiting" in caplog.text
    assert "a served module has still not returned" in caplog.text
    assert await shares(caller, 3) == {other.peer_id: 3}
    stuck.seconds = 0


async def disturb(simulated, servers, make, callers):
    sim = simulated.sim
    for _ in range(12):
        await asyncio.sleep(sim.random.uniform(0, 1))
        server, caller = sim.random.choice(servers), sim.random.choice(callers)
        match sim.random.choice(["reset", "reset", "freeze", "partition", "replace" * bool(make)]):
            case "reset":
                server.host.reset_connections(caller.host)
            case "freeze":
                server.host.freeze()
                await asyncio.sleep(sim.random.choice([0.5, 7]))
                server.host.thaw()
            case "partition":
                sim.block(*sim.random.sample([server.host, caller.host], 2))
                await asyncio.sleep(sim.random.choice([0.5, 7]))
                sim.heal()
            case "replace":
                servers.remove(server)
                server.host.crash() if sim.random.random() < 0.7 else await server.close()
                servers.append(await make())


@pytest.mark.seeds(6)
async def test_random_faults_change_no_result(sim, simulated):
    module = block()

    def make():
        kept = sim.random.choice([0, 2**20])
        options = {"seconds": 0.1, "batch_dim": 0, "max_kept_bytes": kept}
        return simulated.serve({"m": copy.deepcopy(module)}, **options)

    servers, callers = [await make(), await make()], [await simulated.caller() for _ in range(2)]
    faults = asyncio.create_task(disturb(simulated, servers, make, callers))

    async def keep_calling(caller):
        while not faults.done():
            outputs, forward = await caller.forward("m", X)
            await asyncio.sleep(sim.random.uniform(0, 0.3))
            assert_is_of_one_pass(module, outputs, await caller.backward(forward, X))

    await asyncio.gather(faults, *map(keep_calling, callers * 2))


@pytest.mark.seeds(6)
async def test_through_random_faults_each_gradient_counts_exactly_once(sim, simulated):
    module = nn.Linear(8, 8)
    nn.init.zeros_(module.bias)
    options = {"optimizer": torch.optim.SGD([module.bias], lr=1), "seconds": 0.2, "batch_dim": 0}
    server = await simulated.serve({"m": module}, **options)
    callers, passes = [await simulated.caller(patience=120) for _ in range(2)], []
    faults = asyncio.create_task(disturb(simulated, [server], None, callers))

    async def keep_training(caller):
        while not faults.done():
            _, forward = await caller.forward("m", X)
            passes.append(await caller.backward(forward, torch.full_like(X, -0.5)))

    await asyncio.gather(faults, *map(keep_training, callers * 2))
    assert module.bias.tolist() == [len(passes)] * 8
