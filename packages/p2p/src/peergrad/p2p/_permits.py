"""Applying an admission rule, and going on applying it while a connection stays open."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field

from peergrad.p2p._admission import MAX_CREDENTIALS_BYTES, Admission, Applicant
from peergrad.p2p._connection import Connection
from peergrad.p2p._errors import AdmissionError
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._stream import Stream
from peergrad.utils import Runtime, TaskOwner, UsageError, deadline, require_number

logger = logging.getLogger("peergrad.p2p")

# A stream of this protocol carries the sender's new credentials.
PROTOCOL = "/peergrad/credentials/1"
UPDATE_SECONDS = 30.0
CHECK_SECONDS = 10.0
MIN_SECONDS_BETWEEN_CHECKS = 0.01


@dataclass
class Permit:
    """What we know of one connection's admission."""

    peer_id: PeerId
    shown: bytes
    """Our credentials, as the peer last got them."""
    rule_version: int
    credentials: bytes = b""
    seconds_valid: float | None = None
    in_question: asyncio.Event = field(default_factory=asyncio.Event)


class Permits:
    def __init__(self, rule: Admission | None, runtime: Runtime, tasks: TaskOwner) -> None:
        self._rule = rule
        self._runtime = runtime
        self._tasks = tasks
        self._rule_version = 0
        self._watched: dict[Connection, tuple[Permit, asyncio.Task[None]]] = {}

    def open(self, our_id: PeerId) -> None:
        if self._rule is not None:
            self._loop = asyncio.get_running_loop()
            self._rule._listeners.append(self._hear_change)
            self._rule._check_own(self._applicant(our_id, self._our_credentials()))

    def close(self) -> None:
        if self._rule is not None and self._hear_change in self._rule._listeners:
            self._rule._listeners.remove(self._hear_change)

    def begin(self, peer_id: PeerId) -> Permit:
        return Permit(peer_id, self._our_credentials(), self._rule_version)

    async def check(self, permit: Permit) -> None:
        """Raises `AdmissionError` unless the rule clearly admits the peer."""
        if self._rule is None:
            return
        try:
            async with deadline(CHECK_SECONDS, f"no verdict within {CHECK_SECONDS:g} s"):
                answer = await self._rule.check(self._applicant(permit.peer_id, permit.credentials))
            if answer is False:
                raise AdmissionError("the admission rule said no")
            if answer is None or answer is True:
                permit.seconds_valid = None
            else:
                seconds = require_number("the result of check()", answer, allow_zero=True)
                permit.seconds_valid = max(seconds, MIN_SECONDS_BETWEEN_CHECKS)
        except AdmissionError:
            raise
        except Exception:
            logger.exception("the admission rule failed on %s", permit.peer_id)
            raise AdmissionError("the admission rule failed; see the log of its node") from None

    def watch(self, connection: Connection, permit: Permit) -> None:
        if self._rule is not None:
            if permit.rule_version != self._rule_version:
                permit.in_question.set()
            self._watched[connection] = permit, self._tasks.spawn(self._watch(connection, permit))

    def forget(self, connection: Connection) -> None:
        if watched := self._watched.pop(connection, None):
            watched[1].cancel()

    async def receive_update(self, stream: Stream) -> None:
        async with deadline(UPDATE_SECONDS, "the credentials did not arrive in time"):
            credentials = await stream.read_message(max_bytes=MAX_CREDENTIALS_BYTES)
        for permit, _ in self._watched.values():
            if permit.peer_id == stream.peer_id:
                permit.credentials = credentials
                permit.in_question.set()

    async def _watch(self, connection: Connection, permit: Permit) -> None:
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(permit.seconds_valid):
                        await permit.in_question.wait()
                permit.in_question.clear()
                await self.check(permit)
                if (credentials := self._our_credentials()) != permit.shown:
                    permit.shown = credentials
                    self._tasks.spawn(_send_update(connection, credentials))
        except Exception as error:  # Whatever ends the checks must end the connection too.
            logger.info("dropping %s: %s", permit.peer_id, error)
            connection.socket.abort(f"this node admits it no longer: {error}")

    def _hear_change(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop was closed in the meantime.
            self._loop.call_soon_threadsafe(self._question_all)

    def _question_all(self) -> None:
        self._rule_version += 1
        for permit, _ in self._watched.values():
            permit.in_question.set()

    def _our_credentials(self) -> bytes:
        credentials = self._rule.credentials() if self._rule is not None else b""
        if not isinstance(credentials, bytes) or len(credentials) > MAX_CREDENTIALS_BYTES:
            raise UsageError(f"credentials() must return at most {MAX_CREDENTIALS_BYTES:,} bytes")
        return credentials

    def _applicant(self, peer_id: PeerId, credentials: bytes) -> Applicant:
        return Applicant(peer_id=peer_id, credentials=credentials, now=self._runtime.wall_clock())


async def _send_update(connection: Connection, credentials: bytes) -> None:
    async with deadline(UPDATE_SECONDS, "the peer did not take our credentials in time"):
        if stream := await connection.open_stream(PROTOCOL):
            with stream:
                await stream.write_message(credentials)
