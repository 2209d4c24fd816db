"""Wires the three parts of a round to the links between averagers."""

import asyncio
import contextlib
from functools import partial
from urllib.parse import quote

from peergrad.averaging._arrivals import Arrivals
from peergrad.averaging._exchange import Contribution, Exchange, Exchanged, ExchangeError
from peergrad.averaging._group import Group
from peergrad.averaging._ledger import Ledger
from peergrad.averaging._matchmaker import Matchmaker, Search
from peergrad.averaging._mesh import Mesh
from peergrad.averaging._roster import Roster
from peergrad.averaging._tensors import Staging
from peergrad.averaging._wire_pb2 import Control
from peergrad.dht import AsyncDHT
from peergrad.p2p import PeerId, Stream
from peergrad.utils import NetworkError, PeerError


class AbortedError(Exception):
    """The round had no effect anywhere that matters, and may be tried again."""


class Session:
    """One averager's dealings with the others of its name, one round at a time."""

    def __init__(self, dht: AsyncDHT, name: str) -> None:
        self._node = node = dht.node
        self._clock = node.runtime.clock
        self._exchange_protocol = f"/peergrad/exchange/1/{quote(name, safe='')}"
        self._mesh = Mesh(node, f"/peergrad/averaging/1/{quote(name, safe='')}", self)
        self._matchmaker = Matchmaker(
            node.peer_id, node.runtime.random, send=self._mesh.send, on_group=self._on_group
        )
        self._ledger = Ledger(
            node.peer_id, self._clock, send=self._mesh.send, on_decided=self._on_decided
        )
        self._arrivals = Arrivals(
            is_open=lambda round_id: self._ledger.commit_of(round_id) is not None,
            is_over=self._ledger.is_over,
            on_duplicate=lambda round_id, peer: self._ledger.veto(
                round_id, f"{peer} sent its values twice", peer
            ),
        )
        self._roster = Roster(dht, name, self._mesh, self._set_unreachable)
        self._changed = asyncio.Event()
        self._opened = False

    @property
    def peers(self) -> tuple[PeerId, ...]:
        return tuple(self._mesh.links)

    @property
    def group(self) -> Group | None:
        """The group that we are in now."""
        outcome = self._matchmaker.outcome
        return outcome if isinstance(outcome, Group) else None

    @property
    def round_in_doubt(self) -> str | None:
        """Our current round, if the others may commit it, or have, whatever we do now."""
        if self.group and (commit := self._ledger.commit_of(self.group.id)):
            return self.group.id if commit.may_take_effect else None
        return None

    async def open(self) -> None:
        self._mesh.open()
        self._opened = True
        self._node.add_handler(self._exchange_protocol, self._arrivals.accept)
        await self._roster.open()

    async def close(self) -> None:
        if self._opened:
            self._ledger.say_goodbye()
            await self._roster.close()
            await self._node.remove_handler(self._exchange_protocol)
            await self._mesh.close()

    def describe_wait(self) -> str:
        return "a round is under way" if self.group else self._matchmaker.describe_wait()

    async def form_group(self, search: Search) -> Group:
        matchmaker = self._matchmaker
        matchmaker.seek(search)
        while True:
            matchmaker.poll(self._clock())
            if isinstance(matchmaker.outcome, Group):
                return matchmaker.outcome
            if matchmaker.outcome is not None:
                raise matchmaker.outcome
            self._changed.clear()
            # Never less than a millisecond, which is all that some loops can tell apart.
            delay = matchmaker.wake_at and max(matchmaker.wake_at - self._clock(), 0.001)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._changed.wait()

    async def run_round(
        self, group: Group, contribution: Contribution, staging: Staging
    ) -> Exchanged:
        """Returns once the round has committed, with the mean staged, or raises `AbortedError`."""
        async with asyncio.TaskGroup() as tasks:
            exchanging = tasks.create_task(self._exchange(group, contribution, staging))
            verdict = await self._ledger.verdict(group.id)
            exchanging.cancel()
        if verdict.committed:
            exchanged = exchanging.result()
            assert exchanged is not None
            return exchanged
        self._matchmaker.note_abort(group, verdict.reason, verdict.culprit, self._clock())
        raise AbortedError(verdict.reason)

    def rest(self) -> None:
        """Ends a call, however it went. A round that we can still stop is aborted."""
        if self.group is not None:
            self._ledger.veto(self.group.id, f"{self._node.peer_id} left the round")
        self._matchmaker.rest()

    # For the mesh.

    def link_up(self, peer: PeerId) -> None:
        self._matchmaker.link_up(peer)
        self._roster.tend(peer)
        self._changed.set()

    def link_down(self, peer: PeerId) -> None:
        self._matchmaker.link_down(peer)
        self._ledger.lose(peer)
        self._changed.set()

    def receive(self, sender: PeerId, message: Control) -> None:
        if message.HasField("commit"):
            self._ledger.receive(sender, message.commit)
        else:
            self._matchmaker.receive(sender, message)
            self._changed.set()

    async def _exchange(
        self, group: Group, contribution: Contribution, staging: Staging
    ) -> Exchanged | None:
        exchange = Exchange(
            group,
            self._node.peer_id,
            contribution,
            staging,
            open_stream=partial(self._open_stream, group),
            wait_for_stream=partial(self._arrivals.wait_for, group.id),
        )
        try:
            exchanged = await exchange.run()
        except ExchangeError as error:
            self._ledger.veto(group.id, str(error), error.culprit)
            return None
        self._ledger.finish(group.id, exchanged.digest)
        return exchanged

    async def _open_stream(self, group: Group, member: PeerId) -> Stream:
        # The commit needs a link to every member, and matchmaking needed only the leader's.
        if member not in self._mesh.links:
            self._node.add_addresses(member, group.addresses.get(member, ()))
            self._roster.tend(member)
            try:
                await self._mesh.link(member)
            except (NetworkError, PeerError):
                self._set_unreachable(member, member not in self._mesh.links)
                raise
        return await self._node.open_stream(member, self._exchange_protocol)

    def _on_group(self, group: Group, accepted: bool) -> None:
        self._ledger.begin(group)
        if not accepted:
            self._ledger.veto(group.id, f"{self._node.peer_id} was no longer looking for a group")

    def _on_decided(self, round_id: str) -> None:
        self._arrivals.release(round_id)

    def _set_unreachable(self, peer: PeerId, unreachable: bool) -> None:
        self._matchmaker.set_unreachable(peer, unreachable)
        self._changed.set()
