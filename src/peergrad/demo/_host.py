"""The host demo begins the run and invites guests."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from ipaddress import ip_address

from peergrad.demo._invitation import DemoAccess
from peergrad.demo._link import LINGER_SECONDS, PROTOCOL, receive, send
from peergrad.demo._messages import BeginTraining, DemoConfig, DemoFinished, GuestReady
from peergrad.dht import AsyncDHT
from peergrad.p2p import Address, NodeOptions, Stream
from peergrad.utils import PeergradError, UsageError, WaitNotice

logger = logging.getLogger("peergrad.demo")


class HostDemo:
    """Gives guests the run's settings, and begins together with those that it expects."""

    def __init__(
        self,
        config: DemoConfig,
        access: DemoAccess,
        *,
        guests: int,
        listen: Address | None,
        announce: Address | None,
    ) -> None:
        if announce and not (listen and listen.port):
            raise UsageError("--announce needs --listen, with the port that is forwarded to")
        is_local = not announce and (listen is None or listen.is_loopback)
        self.access = access if is_local else access.beyond_loopback()
        # It takes no part in the training and is never killed, so a peer can always join by it.
        self.dht = AsyncDHT(
            **(self.access.options() | NodeOptions(listen=listen, announce=announce or ()))
        )
        self._config = config
        self._expected = guests
        self._behind_router = listen if announce else None
        self._arrivals = 0
        self._present: set[int] = set()
        self._ready: set[int] = set()
        self._digests: dict[str, str] = {}
        self._changed = asyncio.Event()
        self._has_begun = asyncio.Event()
        self._digest: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def seeds(self) -> tuple[Address, ...]:
        """Our own peers join by these, since many routers cannot be dialled from the inside."""
        if not (local := self._behind_router):
            return self.dht.addresses
        if local.kind.startswith("ip") and ip_address(local.host).is_unspecified:
            local = replace(local, host="127.0.0.1" if local.kind == "ip4" else "::1")
        return *self.dht.addresses, local.with_peer(self.dht.peer_id)

    async def share_config(self) -> DemoConfig:
        self.dht.node.add_handler(PROTOCOL, self._serve_guest)
        remote = tuple(each for each in self.dht.addresses if not each.is_loopback)
        invitation = self.access.invitation(remote or self.dht.addresses)
        where = "another machine" if remote else "this machine (for others, add --listen 0.0.0.0:0)"
        print(f"To join from {where}:\n  {invitation}", flush=True)
        return self._config

    async def wait_to_begin(self) -> None:
        if len(self._ready) < self._expected:
            print(self._describe_guests(), flush=True)
        with WaitNotice(logger, self._describe_guests):
            while len(self._ready) < self._expected:
                await self._wait_for_change()
        self._has_begun.set()

    async def exchange_digests(self, digest: str) -> dict[str, str]:
        """Returns the digests of the guests that stayed to the end."""
        self._digest.set_result(digest)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while self._present:
                    await self._wait_for_change()
        return self._digests

    def _describe_guests(self) -> str:
        return f"Waiting for guests: {len(self._ready)} of {self._expected} ready"

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _serve_guest(self, stream: Stream) -> None:
        self._arrivals += 1
        self._present.add(guest := self._arrivals)
        try:
            await self._talk_to_guest(guest, stream)
        except PeergradError:
            print(f"guest {guest} left", flush=True)
        finally:
            self._present.remove(guest)
            self._ready.discard(guest)
            self._changed.set()

    async def _talk_to_guest(self, guest: int, stream: Stream) -> None:
        await send(stream, replace(self._config, guest=guest))
        await receive(stream, GuestReady)
        print(f"guest {guest} joined", flush=True)
        self._ready.add(guest)
        self._changed.set()
        # It reads meanwhile, which is how it learns of a guest that leaves before the start.
        begin = asyncio.create_task(self._tell_to_begin(stream))
        try:
            self._digests[f"guest {guest}"] = (await receive(stream, DemoFinished)).digest
        finally:
            begin.cancel()
        await send(stream, DemoFinished(digest=await asyncio.shield(self._digest)))
        await stream.at_end()  # It has read that.

    async def _tell_to_begin(self, stream: Stream) -> None:
        await self._has_begun.wait()
        with contextlib.suppress(PeergradError):
            await send(stream, BeginTraining())
