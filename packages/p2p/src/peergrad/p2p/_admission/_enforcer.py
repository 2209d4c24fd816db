"""Applying an admission rule, and going on applying it while a connection stays open."""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass, field
from numbers import Real

from peergrad.p2p._admission._rule import MAX_CREDENTIALS_BYTES, Admission, Applicant
from peergrad.p2p._base._errors import AdmissionError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._wire_pb2 import Admittance
from peergrad.utils import NetworkError, PeerError, Runtime, TaskOwner, UsageError, deadline

logger = logging.getLogger("peergrad.p2p")

# A stream of this protocol carries the sender's new credentials, and ends once they are checked.
PROTOCOL = "/peergrad/credentials/1"
UPDATE_SECONDS = 60.0
UPDATE_RETRY_SECONDS = 5.0
FLUSH_SECONDS = 5.0
CHECK_SECONDS = 10.0
MIN_SECONDS_BETWEEN_CHECKS = 0.01
_RULE_FAILED = "the admission rule failed; see the log of its node"


@dataclass
class AdmissionState:
    """What we know of one connection's admission."""

    peer_id: PeerId
    shown: bytes
    """Our credentials, as the peer last took them."""
    rule_version: int
    credentials: bytes = b""
    extent: Admittance.Extent = Admittance.UNSTATED
    is_relay_only: bool = False
    valid_until: float | None = None
    """On the loop's clock."""
    needs_check: asyncio.Event = field(default_factory=asyncio.Event)
    needs_update: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[asyncio.Task[None]] = field(default_factory=list)


class AdmissionEnforcer:
    def __init__(self, rule: Admission | None, runtime: Runtime, tasks: TaskOwner) -> None:
        self._rule = rule
        self._runtime = runtime
        self._tasks = tasks
        self._rule_version = 0
        self._watched: dict[Connection, AdmissionState] = {}

    def open(self, our_id: PeerId) -> None:
        if self._rule is not None:
            self._loop = asyncio.get_running_loop()
            self._rule._listeners.append(self._hear_change)
            self._rule._check_own(self._applicant(our_id, self._our_credentials()))

    async def close(self) -> None:
        """A node may have been started only to revoke a peer, so that news goes out first."""
        if self._rule is not None and self._hear_change in self._rule._listeners:
            self._rule._listeners.remove(self._hear_change)
            updates = [self._show(*watched) for watched in self._watched.items()]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_SECONDS):
                    await asyncio.gather(*updates, return_exceptions=True)

    def begin(self, peer_id: PeerId) -> AdmissionState:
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
        try:
            async with deadline(CHECK_SECONDS, f"no verdict within {CHECK_SECONDS:g} s"):
                answer = await self._rule.check(self._applicant(state.peer_id, state.credentials))
            seconds = _seconds_granted(answer)
        except AdmissionError:
            raise
        except (Exception, asyncio.CancelledError):
            if task is not None and task.cancelling():
                raise  # It is we who are cancelled, and not just something that the rule awaited.
            logger.exception("the admission rule failed on %s", state.peer_id)
            raise AdmissionError(_RULE_FAILED) from None
        state.valid_until = None if seconds == math.inf else asked_at + seconds

    def watch(self, connection: Connection, state: AdmissionState) -> None:
        if self._rule is not None and not state.is_relay_only:
            self._watched[connection] = state
            for loop in self._keep_checking, self._keep_showing:
                state.tasks.append(self._tasks.spawn(loop(connection, state)))
            if state.rule_version != self._rule_version:
                state.needs_check.set()
                state.needs_update.set()

    def forget(self, connection: Connection) -> None:
        if state := self._watched.pop(connection, None):
            for task in state.tasks:
                task.cancel()

    async def receive_update(self, stream: Stream) -> None:
        async with deadline(UPDATE_SECONDS, "the credentials did not arrive in time"):
            credentials = await stream.read_message(max_bytes=MAX_CREDENTIALS_BYTES)
        if state := self._watched.get(stream._connection):
            state.credentials = credentials
            state.needs_check.set()
            # The sender may be about to leave, and the rule must see what it brought before then.
            await self.check(state)

    async def _keep_checking(self, connection: Connection, state: AdmissionState) -> None:
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(state.valid_until):
                        await state.needs_check.wait()
                state.needs_check.clear()
                await self.check(state)
        except AdmissionError as error:
            logger.info("dropping %s: %s", state.peer_id, error)
            connection.socket.abort(f"this node admits it no longer: {error}")

    async def _keep_showing(self, connection: Connection, state: AdmissionState) -> None:
        while True:
            await state.needs_update.wait()
            state.needs_update.clear()
            try:
                await self._show(connection, state)
            except PeerError:
                return  # It is another libp2p implementation.
            except NetworkError:
                await asyncio.sleep(UPDATE_RETRY_SECONDS)
                state.needs_update.set()

    async def _show(self, connection: Connection, state: AdmissionState) -> None:
        if (credentials := self._our_credentials()) == state.shown:
            return
        async with deadline(UPDATE_SECONDS, "the peer did not take our credentials in time"):
            if stream := await connection.open_stream(PROTOCOL, urgent=True):
                with stream:
                    await stream.write_message(credentials)
                    await stream.at_end()
                state.shown = credentials

    def _hear_change(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed in the meantime.
            self._loop.call_soon_threadsafe(self._question_all)

    def _question_all(self) -> None:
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
    return max(seconds, MIN_SECONDS_BETWEEN_CHECKS)
