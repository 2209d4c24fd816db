"""Keeps the collectives of a peer's ranks matched, whichever rank fails and wherever it does.

A rank's next collective is always an all-gather of headers of one size, so it matches whatever the
others do. A header says what its rank is about to do, or that its call has failed. A collective of
any other shape starts only once the headers have shown that all ranks are ready for it.

Each failed call ends an *epoch*, which the headers count. A rank that is interrupted while it waits
sends one header more than the others in that epoch, and they skip it by that count.
"""

import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch

from peergrad.optim._replica._rank_failure import RankFailure
from peergrad.optim._replica._rank_group import RankGroup
from peergrad.utils import ClosedError, UsageError, deferring_signals

MAX_PAYLOAD_BYTES = 2000
_HEADER = struct.Struct(f"<Q40p100p{MAX_PAYLOAD_BYTES}sH")
# A rank that fails or closes waits this long for the others, since it may exit next.
LINGER_SECONDS = 2.0
_FAILED, _CLOSED = "failed", "closed"


class _Header(NamedTuple):
    """Each rank gives one to each exchange."""

    epoch: int
    call: str
    action: str
    payload: bytes


class RankChannel:
    """Through this, an error inside `call` on any rank is raised on all of them."""

    def __init__(self, group: RankGroup) -> None:
        self.failed_alike = False
        """If so, all ranks raised the latest error themselves, at the same point of the call."""
        self._group = group
        self._call = ""
        self._in_call = threading.Lock()
        self._is_waiting = False
        self._failure: RankFailure | None = None
        """All ranks will learn that this has ended the call."""

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @contextmanager
    def call(self, name: str, state: Callable[[], bytes]) -> Iterator[None]:
        if self._group.is_inherited:
            raise UsageError("an Optimizer cannot be used in a forked process")
        if self._in_call.locked():
            raise UsageError("another thread is in a call on this Optimizer; use one at a time")
        with self._in_call:
            try:
                self._call, self.failed_alike = name, False
                yield
            except BaseException as error:
                with deferring_signals():
                    self._end_epoch(error, state())
                raise

    def exchange(self, action: str, payload: bytes = b"") -> list[bytes]:
        """Returns each rank's payload, once all have come to the same action."""
        assert len(payload) <= MAX_PAYLOAD_BYTES
        if self._failure is not None:  # Somebody has caught it, but the others have left the call.
            raise self._failure.error()
        if self._is_waiting:
            raise UsageError("the ranks are in the middle of a call; make this one after it")
        try:
            self._is_waiting = True
            while not self._group.is_idle:
                self._receive()
            while True:
                self._send(action, payload)
                headers = self._receive()
                if all(each.epoch == self._group.epoch for each in headers):
                    break
        finally:
            self._is_waiting = False
        self._require_same(headers)
        return [each.payload for each in headers]

    def transfer(self, action: str, collectives: Sequence[Callable[[Any], Any]]) -> None:
        """Runs collectives on the gloo backend. Their tensors must exist already."""
        with self.committed(action):
            for collective in collectives:
                self._group.start(collective)
            for _ in collectives:
                self._group.finish()

    @contextmanager
    def committed(self, action: str) -> Iterator[None]:
        """All ranks run the block, or none does. An error in it closes the group."""
        self.exchange(action)
        # Ctrl-C may end that wait, but not the next one, which is short since all ranks are here.
        with deferring_signals():
            try:
                self.exchange(action)
                yield
            except BaseException as error:
                if self._failure is None:
                    self._group.close(RankFailure.of(error, self._group.rank))
                raise

    def close(self, reason: str, *, lingers: bool) -> None:
        """The others raise `ClosedError` in their present or next call."""
        if self._group.is_inherited:
            return
        failure = RankFailure(ClosedError, f"rank {self._group.rank} {reason}")
        try:
            if lingers and self._group.end is None and not self._in_call.locked():
                self._send(_CLOSED, failure.encode())
                self._group.peek(LINGER_SECONDS)
        finally:
            self._group.close(failure)

    def _send(self, action: str, payload: bytes) -> None:
        size = min(len(payload), MAX_PAYLOAD_BYTES)
        packed = _HEADER.pack(
            self._group.epoch, self._call.encode(), action.encode(), payload, size
        )
        ours = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
        result = bytearray(_HEADER.size * len(self._group.members))
        rows = torch.frombuffer(result, dtype=torch.uint8).view(-1, _HEADER.size)
        self._group.start(lambda gloo: gloo.allgather([list(rows)], [ours]), result)

    def _receive(self) -> list[_Header]:
        """Returns the oldest headers that we have yet to read, or raises the failure in them."""
        posted: RankFailure | None = None

        def look_for_failure() -> None:
            """A third rank may hold the headers up. As in the group, a note counts a poll later."""
            nonlocal posted
            if posted is not None:
                self._announce(posted)
                raise posted.error()
            posted = self._group.posted_failure()

        headers = _unpack(self._group.finish(look_for_failure))
        for each in headers:
            if each.action == _FAILED and each.epoch == self._group.epoch:
                self._fail(RankFailure.decode(each.payload))
        for each in headers:
            if each.action == _CLOSED:
                self._group.close(RankFailure.decode(each.payload))
        self._group.require_open()
        return headers

    def _require_same(self, headers: list[_Header]) -> None:
        members, first = self._group.members, headers[0]
        for rank, other in zip(members, headers, strict=True):
            if other.call != first.call:
                difference = f"rank {members[0]} called {first.call}, and rank {rank} {other.call}"
            elif other.action != first.action:
                difference = (
                    f"in {first.call}, rank {members[0]} came to {first.action}, "
                    f"and rank {rank} to {other.action}"
                )
            else:
                continue
            self._fail(RankFailure(UsageError, f"all ranks must make the same calls; {difference}"))

    def _fail(self, failure: RankFailure) -> NoReturn:
        self._failure = failure
        raise failure.error()

    def _announce(self, failure: RankFailure) -> None:
        self._failure = failure
        self._send(_FAILED, failure.encode())

    def _end_epoch(self, error: BaseException, state: bytes) -> None:
        if (end := self._group.end) is not None:
            if end.kind is not ClosedError:  # Later calls must not seem to meet it anew.
                message = f"the ranks are no longer connected, since {end.message}"
                self._group.end = RankFailure(ClosedError, message)
        elif self._failure is None:
            failure = RankFailure.of(error, self._group.rank, state)
            self._group.post_failure(failure)
            self._announce(failure)
            headers = _unpack(self._group.peek(LINGER_SECONDS) or b"")
            self.failed_alike = bool(headers and failure.origin) and all(
                (each.epoch, each.action) == (self._group.epoch, _FAILED)
                and RankFailure.decode(each.payload).origin == failure.origin
                for each in headers
            )
        self._group.epoch, self._failure = self._group.epoch + 1, None


def _unpack(data: bytes) -> list[_Header]:
    return [
        _Header(epoch, call.decode(), action.decode(), payload[:size])
        for epoch, call, action, payload, size in _HEADER.iter_unpack(data)
    ]
