"""Sends a pass to the best server of its name, and to another if that one is busy or gone."""

import asyncio
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from peergrad.averaging import CodecChoice, EncodedTree
from peergrad.dht import AsyncDHT
from peergrad.p2p import RemoteError
from peergrad.remote._calling._servers import KnownServer, ServerTable
from peergrad.remote._directory._directory import ModuleDirectory
from peergrad.remote._directory._records import Listing
from peergrad.remote._errors import NoServerError
from peergrad.remote._protocol._exchange import Answer, ServerId, exchange
from peergrad.remote._wire_pb2 import Pass, Provenance, Reply, Request
from peergrad.utils import (
    AsyncResource,
    ChangeNotifier,
    ExpiringStore,
    NetworkError,
    PeerError,
    ProtocolError,
    UsageError,
    WaitNotice,
    deadline,
    wait_at_most,
)

logger = logging.getLogger("peergrad.remote")

# A caller reads the DHT this often while it has a server, and this often while it has none.
REFRESH_SECONDS, SEARCH_SECONDS = 15.0, 0.5
POLL_SECONDS = 0.25
MAX_REASONS_SHOWN = 4
MAX_WARNINGS, QUIET_SECONDS = 64, 600.0


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """This is all that a backward pass needs to know of its forward pass, but for the inputs."""

    call: Pass
    server: ServerId
    provenance: Provenance
    differentiable: list[int]
    """These are the positions of the outputs that have a gradient."""
    has_drawn: bool


@dataclass(kw_only=True)
class _Attempts:
    """Holds what one request has met with so far."""

    request: Request
    home: ServerId | None = None
    """A backward pass belongs to the server of its forward pass, as long as that one lives."""
    server: ServerId | None = None
    refusals: dict[ServerId, Reply] = field(default_factory=dict)
    waited: float = 0.0
    """It has been without a server for so many seconds in all, since one was last busy."""

    def describe(self) -> str:
        whom = f"an answer from {self.server.peer}" if self.server else "a server that is free"
        return f"the call of {self.request.call.name!r} was waiting for {whom}"


class ModuleClient(AsyncResource):
    """`patience` is how long a call waits while it has no server, and `timeout` bounds it all."""

    def __init__(
        self, dht: AsyncDHT, codec: CodecChoice, *, timeout: float | None, patience: float
    ) -> None:
        super().__init__(parent=dht)
        self._node, self._clock = dht.node, dht.node.runtime.clock
        self._codec, self._timeout, self._patience = codec, timeout, patience
        self._changes = ChangeNotifier()
        self._directory = ModuleDirectory(dht, self._tasks, self._changes)
        self._servers = ServerTable(dht.node, self._tasks, self._changes)
        self._last_servers: dict[str, ServerId] = {}
        """Each is still called while it answers, in case the DHT has lost its record."""
        self._warned = ExpiringStore[tuple[str, str], bool](
            max_size=MAX_WARNINGS, clock=self._clock
        )

    async def forward(self, call: Pass, inputs: EncodedTree) -> tuple[EncodedTree, Receipt]:
        attempts = _Attempts(request=Request(call=call))
        answer = await self._call(self._request(attempts, [inputs]))
        assert answer is not None
        assert attempts.server is not None
        self._last_servers[call.name] = attempts.server
        return answer.trees[0], Receipt(
            call=call,
            server=attempts.server,
            provenance=answer.reply.provenance,
            differentiable=list(answer.reply.differentiable),
            has_drawn=answer.reply.has_drawn,
        )

    async def backward(
        self,
        receipt: Receipt,
        backward_id: bytes,
        gradients: EncodedTree,
        inputs: EncodedTree | None,
    ) -> EncodedTree | None:
        """With no `inputs`, it returns None unless the forward pass's server still has them."""
        request = Request(call=receipt.call, backward_id=backward_id, provenance=receipt.provenance)
        attempts = _Attempts(request=request, home=receipt.server)
        trees = [gradients] if inputs is None else [gradients, inputs]
        answer = await self._call(self._request(attempts, trees))
        return None if answer is None else answer.trees[0]

    async def live_children(self, prefixes: Sequence[str], *, is_urgent: bool) -> list[set[int]]:
        """Returns the numbers that follow each prefix in the names that live servers have."""
        max_age = SEARCH_SECONDS if is_urgent else REFRESH_SECONDS
        self._require_open()
        lookups = [self._directory.children_of(each, max_age=max_age) for each in prefixes]
        if not all(each.is_read for each in lookups):
            await self._call(self._changes.wait_until(lambda: all(e.is_read for e in lookups)))
        servers = {server for each in lookups for server in each.values}
        down = [
            known for known in map(self._servers.get, servers) if known and self._is_down(known)
        ]
        for each in down:
            self._servers.probe([each])
        servers -= {each.id for each in down}
        return [
            {number for server in servers & each.values.keys() for number in each.values[server]}
            for each in lookups
        ]

    async def describe_names(self, wanted: str) -> str:
        return await self._call(self._directory.describe_names(wanted))

    async def _open(self) -> None:
        """Nothing is looked up before the first call."""

    async def _close(self) -> None:
        """Its tasks are all that it holds."""

    def _is_down(self, server: KnownServer) -> bool:
        is_too_slow = self._timeout is not None and server.load >= self._timeout
        return server.failure is not None or is_too_slow

    async def _request(self, attempts: _Attempts, trees: Sequence[EncodedTree]) -> Answer | None:
        name, is_whole = attempts.request.call.name, attempts.home is None or len(trees) > 1
        with WaitNotice(logger, attempts.describe):
            async with deadline(self._timeout, lambda: f"{attempts.describe()} at its timeout"):
                while server := await self._choose(attempts, may_move=is_whole):
                    if (answer := await self._attempt(attempts, server, trees)) is None:
                        continue
                    reply = answer.reply
                    if reply.outcome == Reply.DONE:
                        self._warn(name, reply.text)
                        return answer
                    if reply.outcome == Reply.RAISED:
                        text = f"{name!r} on {server.id.peer} raised {reply.kind}: {reply.text}"
                        raise RemoteError(text, kind=reply.kind)
                    if reply.outcome != Reply.BUSY:
                        attempts.refusals[server.id] = reply
        return None

    async def _attempt(
        self, attempts: _Attempts, server: KnownServer, trees: Sequence[EncodedTree]
    ) -> Answer | None:
        """Returns None if the server has failed."""
        attempts.server, started_at = server.id, self._clock()
        server.in_flight += 1
        try:
            answer = await exchange(self._node, server.id, attempts.request, trees, self._codec)
            if len(answer.trees) != (answer.reply.outcome == Reply.DONE):
                raise ProtocolError("its reply is malformed")
        except (NetworkError, PeerError) as error:
            logger.info("the server %s has failed: %s", server.id.peer, error)
            self._servers.note_failure(server, error)
            return None
        except asyncio.CancelledError:
            self._servers.note_unanswered(
                server, max(self._clock() - started_at, self._timeout or 0)
            )
            raise
        finally:
            server.in_flight -= 1
        seconds = None if attempts.home else self._clock() - started_at
        self._servers.note_reply(server, answer.reply, seconds)
        if answer.reply.outcome == Reply.BUSY:
            attempts.waited = 0.0
        return answer

    async def _choose(self, attempts: _Attempts, *, may_move: bool) -> KnownServer | None:
        """Waits for a server that is ready. It returns None only if the request may not move."""
        attempts.server, name = None, attempts.request.call.name
        began_at, waited_before = self._clock(), attempts.waited
        while True:
            lookup = self._directory.servers_of(name, max_age=REFRESH_SECONDS)
            candidates = self._candidates(attempts, lookup.values)
            home = next((each for each in candidates if each.id == attempts.home), None)
            is_home_up = home is not None and home.failure is None
            if not (may_move or is_home_up):
                return None
            self._servers.probe(candidates)
            now = self._clock()
            attempts.waited = waited_before + now - began_at
            if best := self._servers.best_of([home] if home and is_home_up else candidates):
                return best
            has_looked = lookup.read_at >= began_at
            # A server that has not failed is either busy, or about to answer its first probe.
            if has_none := all(each.failure for each in candidates):
                self._directory.servers_of(name, max_age=SEARCH_SECONDS if has_looked else 0)
            is_late = attempts.waited >= self._patience
            are_all_refusing = not candidates and any(
                each.outcome == Reply.REFUSED for each in attempts.refusals.values()
            )
            if are_all_refusing or (has_none and has_looked and is_late):
                await self._give_up(attempts, lookup.values, lookup.error)
            pauses = (each.busy_until - now for each in candidates if each.busy_until > now)
            await wait_at_most(min([POLL_SECONDS, *pauses]), self._changes.wait())

    def _candidates(
        self, attempts: _Attempts, listings: Mapping[ServerId, Listing]
    ) -> list[KnownServer]:
        name, wanted = attempts.request.call.name, attempts.request.provenance.weights
        if len({each.weights for each in listings.values()} - {b""}) > 1:
            self._warn(name, "its frozen servers differ in their weights or their settings")
        fit = [s for s, each in listings.items() if not attempts.home or each.weights == wanted]
        last = self._servers.get(self._last_servers[name]) if name in self._last_servers else None
        unlisted = attempts.home or (last.id if last and not last.failure else None)
        servers = dict.fromkeys([unlisted, *fit] if unlisted else fit)
        return [
            self._servers.add(each, listings.get(each))
            for each in servers
            if each not in attempts.refusals
        ]

    async def _give_up(
        self, attempts: _Attempts, listed: Collection[ServerId], error: str | None
    ) -> NoReturn:
        name, reasons = attempts.request.call.name, []
        for server in dict.fromkeys([*attempts.refusals, *filter(None, [attempts.home]), *listed]):
            known, refusal = self._servers.get(server), attempts.refusals.get(server)
            if refusal is not None and refusal.outcome == Reply.REFUSED:
                raise UsageError(f"{server.peer} refuses the call of {name!r}: {refusal.text}")
            reason = refusal.text if refusal else known and known.failure
            reason = reason or "its weights are not those of the forward pass"
            reasons.append(reason if str(server.peer) in reason else f"{server.peer}: {reason}")
        shown = "; ".join(reasons[:MAX_REASONS_SHOWN])
        if attempts.home:
            raise NoServerError(f"no server of {name!r} can take over the backward pass ({shown})")
        if reasons:
            raise NoServerError(f"no server of {name!r} answers ({shown})")
        if error is not None:
            raise NoServerError(f"the DHT cannot say who serves {name!r}: {error}")
        self._directory.reread_prefixes(name, max_age=SEARCH_SECONDS)
        raise NoServerError(f"nobody serves {name!r}; {await self._directory.describe_names(name)}")

    def _warn(self, name: str, text: str) -> None:
        if text and (name, text) not in self._warned:
            self._warned.set((name, text), True, ttl=QUIET_SECONDS)
            logger.warning("a call of %r: %s", name, "".join(filter(str.isprintable, text[:200])))
