"""The tests of state transfer share these states, donors and downloaders."""

import asyncio
import weakref
from dataclasses import dataclass, field

import torch

from peergrad.averaging import (
    AsyncStateTransfer,
    PackedState,
    SharedState,
)
from peergrad.averaging._transfer._limits import TransferLimits
from peergrad.p2p import AsyncNode
from peergrad.p2p.testing import Host
from peergrad.utils import (
    serialize,
)

PROTOCOL = "/peergrad/state/2/a%2Frun"
NAME = "a/run"
MB = 10**6
LIMITS = TransferLimits()
# Each host has half of the one-way delay.
DELAY, ROUND_TRIP = 0.01, 0.04


def noise(size, seed=0):
    return torch.rand(size // 4, generator=torch.Generator().manual_seed(seed))


def shared(size=2 * MB, *, seed=0, version=0):
    return SharedState(state={"weights": noise(size, seed), "seed": seed}, version=version)


def assert_same(got, offered):
    ours, theirs = PackedState.of(got.state), PackedState.of(offered.state)
    assert (got.version, ours.outline) == (offered.version, theirs.outline)
    assert list(map(bytes, ours.raw())) == list(map(bytes, theirs.raw()))


@dataclass
class Donor:
    host: Host
    node: AsyncNode
    offer: object
    """What `provide` returns, or a function that makes it from the request."""
    seconds: float = 0
    requests: list = field(default_factory=list)
    transfer: AsyncStateTransfer | None = None

    async def provide(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.seconds)
        return self.offer(request) if callable(self.offer) else self.offer


class Joiner:
    """A downloader, and donors that are connected to it."""

    @classmethod
    async def start(cls, sim, codec="none", **link):
        self = cls()
        self.sim, self.host = sim, sim.add_host(delay=DELAY, **link)
        self.node = await self.host.start_node()
        self.transfer = await AsyncStateTransfer(self.node, NAME, codec=codec).start()
        return self

    async def add(self, offer, *, seconds=0, bandwidth=MB, handler=None, codec="none"):
        host = self.sim.add_host(delay=DELAY, bandwidth=bandwidth)
        donor = Donor(host, await host.start_node(), offer, seconds)
        await self.node.connect(donor.node.addresses)
        if handler is None:
            donor.transfer = AsyncStateTransfer(
                donor.node, NAME, provide=donor.provide, codec=codec
            )
            await donor.transfer.start()
        else:
            donor.node.add_handler(PROTOCOL, handler)
        return donor

    def download(self, donors, **options):
        ids = [donor.node.peer_id for donor in donors]
        return self.host.spawn(self.transfer.download(ids, **options))

    async def timed(self, donors, **options):
        began = self.sim.now
        return await self.download(donors, **options), self.sim.now - began


def given_by(donor, got):
    return got.donors.get(donor.node.peer_id, 0)


def answering(answer, then=b""):
    """A handler that plays a broken donor."""

    async def handle(stream):
        await stream.read_message()
        await stream.write_message(answer)
        await stream.write(then)
        await asyncio.Event().wait()

    return handle


def count_alive(references):
    return sum(each() is not None for each in references)


class Tracked:
    """Makes a new state for each request, and tells how many are still held."""

    def __init__(self, size=2 * MB):
        self.size, self._made = size, []

    def __call__(self, _):
        state = shared(self.size)
        self._made += weakref.ref(state), weakref.ref(state.state["weights"].untyped_storage())
        return state

    @property
    def held(self):
        return count_alive(self._made) > 0


def outline_of(dtype, shape):
    return serialize({"<peergrad: tensor>": (dtype, shape)})
