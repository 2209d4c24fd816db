"""Shares one device among callers: fairly, in batches, and within bounds."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from peergrad.utils import ChangeNotifier, Clock, Offload, PeerError, WaitNotice

J = TypeVar("J")
R = TypeVar("R")

logger = logging.getLogger("peergrad.remote")

# Even a batch that takes no time by the clock must move its callers back in the order.
MIN_BATCH_SECONDS = 1e-6
SMOOTHING = 0.2
# It outlasts a caller's longest pause after a refusal.
CLAIM_SECONDS = 3.0


class BusyError(PeerError):
    """The executor has no room for the request just now."""


@dataclass(frozen=True, kw_only=True)
class ExecutorLimits:
    """These bound an executor's queue, its memory and its batches."""

    max_bytes: int
    """It bounds the requests that are held, together with the replies that are being sent."""
    max_batch_rows: int
    max_requests: int = 2048
    max_wait_seconds: float = 30.0
    """A request that has waited this long is sent away, since another server may be free."""


class _Claim(NamedTuple):
    """Saves room for a large request that was refused, which small ones could keep out for ever."""

    caller: Hashable
    nbytes: int
    until: float


@dataclass(eq=False)
class _Waiting(Generic[J, R]):
    """Holds a job until its result is there."""

    job: J
    account: "Account"
    key: Hashable | None
    rows: int
    result: asyncio.Future[tuple[R, float]]
    since: float


@dataclass(eq=False)
class Account:
    """Says what one caller holds, and how much of the device's time it has had."""

    seconds: float
    requests: int = 0
    nbytes: int = 0
    unsent_replies: int = 0
    queue: deque[_Waiting[Any, Any]] = field(default_factory=deque)


class Executor(Generic[J, R]):
    """Calls `run_batch` through `offload`, for the caller that has had the least time so far."""

    def __init__(
        self,
        run_batch: Callable[[Sequence[J]], Sequence[R]],
        offload: Offload,
        clock: Clock,
        limits: ExecutorLimits,
    ) -> None:
        self._run_batch, self._offload, self._clock = run_batch, offload, clock
        self._limits = limits
        self._accounts: dict[Hashable, Account] = {}
        self._changes = ChangeNotifier()
        self._requests = self._nbytes = 0
        self._claim: _Claim | None = None
        self._turn_seconds = 0.0
        """The caller of the latest batch had had so much time. A new one begins with as much."""
        self._job_seconds = 0.0
        self._running_since: float | None = None

    @property
    def load(self) -> float:
        """A new request may expect to wait for so many seconds."""
        waiting = sum(len(each.queue) for each in self._accounts.values())
        if self._running_since is None:
            return waiting * self._job_seconds
        return waiting * self._job_seconds + max(
            self._clock() - self._running_since, self._job_seconds
        )

    @contextmanager
    def admit(self, caller: Hashable, nbytes: int) -> Iterator[Account]:
        """Holds room for a request, or raises `BusyError`."""
        account, limits = self._accounts.get(caller) or Account(self._turn_seconds), self._limits
        if not _has_room(limits.max_requests, self._requests, account.requests, 1):
            raise BusyError("its queue is full")
        claim = self._claim if self._claim and self._claim.until > self._clock() else None
        is_claimed = claim is not None and claim.caller != caller
        used = self._nbytes + (claim.nbytes if claim and is_claimed else 0)
        has_room = _has_room(limits.max_bytes, used, account.nbytes, nbytes)
        if not (is_claimed or account.requests):
            self._claim = (
                None if has_room else _Claim(caller, nbytes, self._clock() + CLAIM_SECONDS)
            )
        if not has_room:
            raise BusyError("its queue has no room for so many bytes")
        self._accounts[caller] = account
        self._charge(account, 1, nbytes)
        try:
            yield account
        finally:
            self._charge(account, -1, -nbytes)

    @contextmanager
    def replying(self, account: Account, nbytes: int) -> Iterator[None]:
        """Counts a reply until it has been sent."""
        account.unsent_replies += 1
        self._charge(account, 0, nbytes)
        try:
            yield
        finally:
            account.unsent_replies -= 1
            self._charge(account, 0, -nbytes)
            self._changes.notify()

    async def submit(
        self, account: Account, job: J, *, key: Hashable | None, rows: int
    ) -> tuple[R, float]:
        """Returns the result and the seconds of waiting, or raises `BusyError` if no turn comes.

        Jobs with one `key` may share a batch.
        """
        loop = asyncio.get_running_loop()
        waiting = _Waiting[J, R](job, account, key, rows, loop.create_future(), self._clock())
        account.seconds = max(account.seconds, self._turn_seconds)  # Idling earns no credit.
        account.queue.append(waiting)
        self._changes.notify()
        timer = loop.call_later(self._limits.max_wait_seconds, _send_away, waiting)
        try:
            return await waiting.result
        finally:
            timer.cancel()
            if waiting in account.queue:
                account.queue.remove(waiting)
            del waiting  # An error's traceback would hold it in a cycle.

    async def run(self) -> NoReturn:
        while True:
            await self._changes.wait_until(self._in_turn)
            await self._run(self._take_batch())

    def _in_turn(self) -> list[Account]:
        """While memory is short, a caller must first take the replies that it has."""
        is_short = self._nbytes > self._limits.max_bytes
        ready = (
            a for a in self._accounts.values() if a.queue and not (is_short and a.unsent_replies)
        )
        return sorted(ready, key=lambda each: each.seconds)

    def _take_batch(self) -> list[_Waiting[J, R]]:
        accounts = self._in_turn()
        self._turn_seconds = max(self._turn_seconds, accounts[0].seconds)
        self._forget_idle_accounts()
        batch = [first := accounts[0].queue.popleft()]
        room = self._limits.max_batch_rows - first.rows
        for account in accounts if first.key is not None else ():
            for each in [each for each in account.queue if each.key == first.key]:
                if each.rows > room:
                    break
                room -= each.rows
                account.queue.remove(each)
                batch.append(each)
        return batch

    async def _run(self, batch: list[_Waiting[J, R]]) -> None:
        if not (batch := [each for each in batch if not each.result.done()]):
            return  # Their callers have only just given up.
        self._running_since = started_at = self._clock()
        with WaitNotice(logger, "a served module has still not returned"):
            results = await self._offload(partial(self._run_batch, [each.job for each in batch]))
        self._running_since, seconds = None, max(self._clock() - started_at, MIN_BATCH_SECONDS)
        self._job_seconds += SMOOTHING * (seconds / len(batch) - self._job_seconds)
        rows = sum(each.rows for each in batch)
        for each, result in zip(batch, results, strict=True):
            each.account.seconds += seconds * each.rows / rows
            if not each.result.done():
                each.result.set_result((result, started_at - each.since))

    def _charge(self, account: Account, requests: int, nbytes: int) -> None:
        account.requests += requests
        account.nbytes += nbytes
        self._requests += requests
        self._nbytes += nbytes

    def _forget_idle_accounts(self) -> None:
        """One that is ahead is remembered between its requests, while there are few accounts."""
        is_crowded = len(self._accounts) > self._limits.max_requests
        self._accounts = {
            caller: each
            for caller, each in self._accounts.items()
            if each.requests or (each.seconds > self._turn_seconds and not is_crowded)
        }


def _has_room(limit: int, used: int, own: int, wanted: int) -> bool:
    """A caller's further requests get only half of what the others leave, so a newcomer fits."""
    free = limit - (used - own)
    return own + wanted <= (free // 2 if own else free)


def _send_away(waiting: _Waiting[J, R]) -> None:
    if waiting in waiting.account.queue and not waiting.result.done():
        waiting.account.queue.remove(waiting)
        waiting.result.set_exception(BusyError("the request has waited too long for its turn"))
