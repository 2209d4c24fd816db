"""A table whose background work has died says so, and a slow call says what it waits for."""

import asyncio

import pytest

from peergrad.dht import AsyncDHT
from peergrad.utils import InternalError


@pytest.mark.parametrize(
    "name",
    [
        "ReachabilityProbe.run",
        "AsyncDHT._follow_node",
        "TableMaintenance._keep_fresh",
        "TableMaintenance._keep_reconnecting",
        "Replicator._follow_table",
        "Replicator._forward_writes",
        "Replicator._check_replicas",
    ],
)
async def test_the_end_of_a_task_that_it_needs_reaches_its_callers(sim, name):
    host = sim.add_host()
    async with AsyncDHT(network=host, runtime=host.runtime) as dht:
        [task] = [each for each in asyncio.all_tasks() if each.get_coro().__qualname__ == name]
        task.cancel()
        for call in dht.wait_closed(), dht.get("key"):
            with pytest.raises(InternalError, match=name):
                await call
        assert dht.node.closed


async def test_a_call_that_a_node_holds_up_says_so(tables, caplog):
    stuck, dht = await tables.swarm(2)

    async def find(_):
        await asyncio.Future()

    stuck._service.find = find
    assert await dht.nearest_peers("key") == [dht.peer_id]
    assert "still waiting for the DHT's nodes to answer" in caplog.messages
