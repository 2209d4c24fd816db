"""The renewal of a mapping, at a router that is a mock. tests/internet has a real one."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from peergrad.p2p import Address, Node
from peergrad.p2p._nat import _port_mapping
from peergrad.p2p._nat._limits import NatLimits
from peergrad.utils import NetworkError, TaskOwner


@pytest.fixture
def router(monkeypatch):
    router = AsyncMock(our_host="192.168.0.2")
    router.find.return_value, router.add.return_value = router, 4001
    router.external_host.return_value = "192.0.2.1"
    # The mock stands in for the optional library, which need not be installed.
    monkeypatch.setattr(_port_mapping, "find_spec", lambda name: router)
    monkeypatch.setattr(_port_mapping, "_import_gateway", lambda: router)
    return router


async def test_a_mapping_outlasts_failed_renewals_until_its_lease_ends(sim, router, caplog):
    mapper = _port_mapping.PortMapper(sim.add_host().runtime, NatLimits())
    changes, tasks, mapped = [], TaskOwner("test"), (Address.parse("192.0.2.1:4001"),)
    await mapper.open([Address.parse("192.168.0.2:4001")], changes.append, tasks)
    router.find.side_effect = NetworkError("no router answers")
    await asyncio.sleep(3100)
    assert (set(changes), caplog.messages) == ({mapped}, [])
    await asyncio.sleep(1000)
    assert (changes[-1], len(caplog.messages)) == ((), 1)
    router.find.side_effect = None
    await asyncio.sleep(300)
    assert changes[-1] == mapped
    await tasks.close()


@pytest.mark.parametrize("host", ["0.0.0.0", "192.168.0.2"])
async def test_only_a_wildcards_mapping_follows_a_new_lan_address(sim, router, caplog, host):
    mapper = _port_mapping.PortMapper(sim.add_host().runtime, NatLimits())
    changes, tasks = [], TaskOwner("test")
    await mapper.open([Address.parse(f"{host}:4001")], changes.append, tasks)
    router.our_host = "192.168.0.9"
    await asyncio.sleep(4000)
    await tasks.close()
    if host == "0.0.0.0":
        assert (set(changes), caplog.messages) == ({(Address.parse("192.0.2.1:4001"),)}, [])
        assert router.add.call_args.args[1] == Address.parse("192.168.0.9:4001")
    else:
        assert (changes[-1], router.add.call_count) == ((), 1)
        assert "192.168.0.9, where we do not listen" in caplog.text


def test_a_node_on_a_wildcard_maps_an_address_that_it_did_not_start_with(router):
    with Node(listen="0.0.0.0:0", admission=lambda _: False, port_mapping=True) as node:
        port = node.addresses[-1].port
    assert router.add.call_args.args[1] == Address.parse(f"{router.our_host}:{port}")
