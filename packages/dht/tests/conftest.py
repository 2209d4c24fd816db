import pytest

from peergrad.dht import AsyncDHT
from peergrad.dht._records._keys import encode_key, position_of


class Tables:
    """Starts nodes on simulated hosts, whose clocks differ by hours."""

    def __init__(self, sim):
        self.sim = sim

    async def join(
        self, through=(), *, host=None, validators=(), replicas=8, limits=None, **options
    ):
        host = host or self.sim.add_host(delay=0.01)
        node = await host.start_node(getattr(through, "addresses", through), **options)
        dht = await AsyncDHT(
            node=node, validators=validators, replicas=replicas, limits=limits
        ).start()
        dht.host = host
        return dht

    async def swarm(self, size, **options):
        dhts = [await self.join(**options)]
        while len(dhts) < size:
            dhts.append(await self.join(self.sim.random.choice(dhts), **options))
        return dhts

    @staticmethod
    def by_distance(dhts, key):
        position = position_of(encode_key(key))
        return sorted(dhts, key=lambda dht: position_of(bytes(dht.peer_id)) ^ position)

    def holders(self, dhts, key):
        """Nearest first."""
        position = position_of(encode_key(key))
        return [dht for dht in self.by_distance(dhts, key) if dht._storage.stored_key(position)]


@pytest.fixture
def tables(sim):
    return Tables(sim)
