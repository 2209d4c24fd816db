"""Every benchmark starts hivemind's DHT with nothing that would look for the internet."""

from typing import Any


def start_hivemind_dht(address: str, ip: str = "127.0.0.1") -> Any:
    """The first node has no `address` to join through."""
    import hivemind

    return hivemind.DHT(
        initial_peers=[address] if address else [],
        host_maddrs=[f"/ip4/{ip}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        use_relay=False,
        start=True,
    )


def address_of(dht: Any) -> str:
    return str(dht.get_visible_maddrs()[0])
