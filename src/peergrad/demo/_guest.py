"""A demo that adds its peers to another's run, on that one's terms."""

import asyncio

from peergrad.demo._invitation import Access
from peergrad.demo._link import LINGER_SECONDS, PROTOCOL, receive, send
from peergrad.demo._messages import Begin, Finished, Ready, Terms
from peergrad.dht import AsyncDHT
from peergrad.p2p import Address, Stream
from peergrad.utils import NetworkError, PeerError, PeergradError


class Guest:
    _stream: Stream

    def __init__(self, addresses: tuple[Address, ...], access: Access) -> None:
        self.access = access
        self.dht = AsyncDHT(addresses, **access.options())
        self._addresses = addresses

    @property
    def seeds(self) -> tuple[Address, ...]:
        """With our own node, so that a replacement can join after the host has gone."""
        return *self._addresses, *self.dht.addresses

    async def agree(self) -> Terms:
        host = await self.dht.node.connect(self._addresses)
        self._stream = await self.dht.node.open_stream(host, PROTOCOL)
        return await receive(self._stream, Terms)

    async def wait_to_begin(self) -> None:
        try:
            await send(self._stream, Ready())
            await receive(self._stream, Begin)
        except NetworkError:
            raise PeerError("the other demo ended before this one could begin") from None

    async def exchange_digests(self, digest: str) -> dict[str, str]:
        """Returns the host's, if it stayed to the end."""
        try:
            with self._stream:
                await send(self._stream, Finished(digest=digest))
                async with asyncio.timeout(LINGER_SECONDS):
                    return {"the host": (await receive(self._stream, Finished)).digest}
        except (PeergradError, TimeoutError):
            print("the host left", flush=True)
            return {}
