"""Applies an admission rule, and goes on applying it while a session stays open.

A peer is checked again when its time is up, when it shows new credentials, and when the rule
changes. A rule that raises, hangs or answers nonsense admits nobody.
"""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass, field
from functools import partial
from numbers import Real

from peergrad.p2p._admission._limits import AdmissionLimits
from peergrad.p2p._admission._rule import MAX_CREDENTIALS_BYTES, Admission, Applicant
from peergrad.p2p._base._errors import AdmissionError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._session import YamuxSession
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._wire_pb2 import Admittance
from peergrad.utils import (
    NetworkError,
    PeerError,
    Runtime,
    TaskOwner,
    ThreadOwner,
    UsageError,
    deadline,
    wait_at_most,
)

logger = logging.getLogger("peergrad.p2p")

# A stream of this protocol carries the sender's new credentials, and ends once they are checked.
PROTOCOL = "/peergrad/credentials/1"
_RULE_FAILED = "the admission rule failed; see the log of its node"


@dataclass
class AdmissionState:
    """Holds what we know of one connection's admission."""

    peer_id: PeerId
    shown: bytes
    """These are our credentials, as the peer last took them."""
    rule_version: int
    credentials: bytes = b""
    extent: Admittance.Extent = Admittance.UNSTATED
    is_relay_only: bool = False
    """It is set for a relay that we use, and do not admit."""
    valid_until: float | None = None
    """It is on the loop's clock."""
    needs_check: asyncio.Event = field(default_factory=asyncio.Event)
    needs_update: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[asyncio.Task[None]] = field(default_factory=list)


class AdmissionEnforcer:
    """Keeps checking each admitted peer, and keeps showing it our current credentials."""

    def __init__(
        self, rule: Admission | None, runtime: Runtime, tasks: TaskOwner, limits: AdmissionLimits
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._rule = rule
        self._runtime = runtime
        self._tasks = tasks
        self._rule_version = 0
        self._is_listening = False
        self._watched: dict[YamuxSession, AdmissionState] = {}

    def open(self, our_id: PeerId) -> None:
        if self._rule is not None:
            self._loop = asyncio.get_running_loop()
            self._rule.add_listener(self._hear_change)
            self._is_listening = True
            self._rule.check_own_node(self._applicant(our_id, self._our_credentials()))

    async def close(self) -> None:
        """A node may have been started only to revoke a peer, so that news goes out first."""
        if self._rule is not None and self._is_listening:
            self._rule.remove_listener(self._hear_change)
            updates = [self._show(*watched) for watched in self._watched.items()]
            await wait_at_most(
                self._limits.flush_seconds, asyncio.gather(*updates, return_exceptions=True)
            )

    def begin(self, peer_id: PeerId) -> AdmissionState:
        assert self._owner.is_current()
        try:
            return AdmissionState(peer_id, self._our_credentials(), self._rule_version)
        except Exception:
            logger.exception("the admission rule gave no credentials")
            raise AdmissionError(_RULE_FAILED) from None

    async def check(self, state: AdmissionState) -> None:
        """Raises `AdmissionError` unless the rule clearly admits the peer."""
        if self._rule is None:
            return
        task, asked_at = asyncio.current_task(), self._loop.time()
        allowed = self._limits.check_seconds
        try:
            async with deadline(allowed, f"no verdict within {allowed:g} s"):
                answer = await self._rule.check(self._applicant(state.peer_id, state.credentials))
            seconds = max(_seconds_granted(answer), self._limits.min_recheck_seconds)
        except AdmissionError:
            raise
        except (Exception, asyncio.CancelledError):
            if task is not None and task.cancelling():
                raise  # It is we who are cancelled, and not just something that the rule awaited.
            logger.exception("the admission rule failed on %s", state.peer_id)
            raise AdmissionError(_RULE_FAILED) from None
        state.valid_until = None if seconds == math.inf else asked_at + seconds

    def watch(self, session: YamuxSession, state: AdmissionState) -> None:
        assert self._owner.is_current()
        if self._rule is not None and not state.is_relay_only:
            self._watched[session] = state
            for loop in self._keep_checking, self._keep_showing:
                state.tasks.append(task := self._tasks.spawn(loop(session, state)))
                task.add_done_callback(partial(self._drop_if_dead, session))
            if state.rule_version != self._rule_version:
                state.needs_check.set()
                state.needs_update.set()

    def forget(self, session: YamuxSession) -> None:
        if state := self._watched.pop(session, None):
            for task in state.tasks:
                task.cancel()

    async def receive_update(self, stream: Stream, session: YamuxSession) -> None:
        async with deadline(self._limits.update_seconds, "the credentials did not arrive in time"):
            credentials = await stream.read_message(max_bytes=MAX_CREDENTIALS_BYTES)
        if state := self._watched.get(session):
            state.credentials = credentials
            state.needs_check.set()
            # The sender may be about to leave, and the rule must see what it brought before then.
            await self.check(state)

    def _drop_if_dead(self, session: YamuxSession, task: asyncio.Task[None]) -> None:
        """A peer that nobody checks any more must not stay admitted."""
        is_needed = session in self._watched and not self._tasks.closed
        if is_needed and (task.cancelled() or task.exception()):
            cause = "a cancellation" if task.cancelled() else repr(task.exception())
            session.abort(f"the checks of its admission ended with {cause}")

    async def _keep_checking(self, session: YamuxSession, state: AdmissionState) -> None:
        try:
            while True:
                left = None if state.valid_until is None else state.valid_until - self._loop.time()
                await wait_at_most(left, state.needs_check.wait())
                state.needs_check.clear()
                await self.check(state)
        except AdmissionError as error:
            logger.info("dropping %s: %s", state.peer_id, error)
            session.abort(f"this node admits it no longer: {error}")

    async def _keep_showing(self, session: YamuxSession, state: AdmissionState) -> None:
        while True:
            await state.needs_update.wait()
            state.needs_update.clear()
            try:
                await self._show(session, state)
            except PeerError:
                return  # It is another libp2p implementation.
            except NetworkError:
                await asyncio.sleep(self._limits.update_retry_seconds)
                state.needs_update.set()

    async def _show(self, session: YamuxSession, state: AdmissionState) -> None:
        if (credentials := self._our_credentials()) == state.shown:
            return
        async with deadline(
            self._limits.update_seconds, "the peer did not take our credentials in time"
        ):
            if stream := await session.open_stream(PROTOCOL, urgent=True):
                with stream:
                    await stream.write_message(credentials)
                    await stream.at_end()
                state.shown = credentials

    def _hear_change(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed in the meantime.
            self._loop.call_soon_threadsafe(self._tasks.call_vital, self._recheck_all)

    def _recheck_all(self) -> None:
        assert self._owner.is_current()
        self._rule_version += 1
        for state in self._watched.values():
            state.needs_check.set()
            state.needs_update.set()

    def _our_credentials(self) -> bytes:
        credentials = self._rule.credentials() if self._rule is not None else b""
        if not isinstance(credentials, bytes) or len(credentials) > MAX_CREDENTIALS_BYTES:
            raise UsageError(f"credentials() must return at most {MAX_CREDENTIALS_BYTES:,} bytes")
        return credentials

    def _applicant(self, peer_id: PeerId, credentials: bytes) -> Applicant:
        return Applicant(peer_id=peer_id, credentials=credentials, now=self._runtime.wall_clock())


def _seconds_granted(answer: object) -> float:
    if answer is None or answer is True:
        return math.inf
    if not isinstance(answer, Real):
        raise TypeError(f"check() must return None or seconds, not {answer!r:.80}")
    if not (seconds := float(answer)) > 0:
        raise AdmissionError("the admission rule said no")
    return seconds
