"""A guest demo adds its peers to the run that another demo began."""

import asyncio
import logging

from peergrad.demo._invitation import DemoAccess
from peergrad.demo._link import LINGER_SECONDS, PROTOCOL, receive, send
from peergrad.demo._messages import BeginTraining, DemoConfig, DemoFinished, GuestReady
from peergrad.dht import AsyncDHT
from peergrad.p2p import Address, Stream
from peergrad.utils import NetworkError, PeerError, PeergradError, WaitNotice

logger = logging.getLogger("peergrad.demo")


class GuestDemo:
    """Takes the run's settings from the host, and compares digests with it at the end."""

    _stream: Stream

    def __init__(self, addresses: tuple[Address, ...], access: DemoAccess) -> None:
        self.access = access
        self.dht = AsyncDHT(addresses, **access.options())
        self._addresses = addresses

    @property
    def seeds(self) -> tuple[Address, ...]:
        """They include our own node, so that a replacement can join after the host has gone."""
        return *self._addresses, *self.dht.addresses

    async def share_config(self) -> DemoConfig:
        host = await self.dht.node.connect(self._addresses)
        self._stream = await self.dht.node.open_stream(host, PROTOCOL)
        with WaitNotice(logger, "still waiting for the other demo's settings"):
            return await receive(self._stream, DemoConfig)

    async def wait_to_begin(self) -> None:
        try:
            await send(self._stream, GuestReady())
            with WaitNotice(logger, "still waiting for the other demo to begin"):
                await receive(self._stream, BeginTraining)
        except NetworkError:
            raise PeerError("the other demo ended before this one could begin") from None

    async def exchange_digests(self, digest: str) -> dict[str, str]:
        """Returns the host's digest, if it stayed to the end."""
        try:
            with self._stream:
                await send(self._stream, DemoFinished(digest=digest))
                async with asyncio.timeout(LINGER_SECONDS):
                    return {"the host": (await receive(self._stream, DemoFinished)).digest}
        except (PeergradError, TimeoutError):
            print("the host left", flush=True)
            return {}
