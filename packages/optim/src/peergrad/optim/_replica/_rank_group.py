"""Runs collectives that never time out, but whose waits can be interrupted and explained.

A collective cannot say whom it waits for, nor why a rank has gone. So the ranks also leave notes in
the store of the user's group, which are read only once a wait has grown long or has failed.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from peergrad.optim._replica._rank_failure import RankFailure, name_ranks
from peergrad.optim._replica._rank_notes import RankNotes
from peergrad.optim._replica._rank_sockets import keeping_out_of_forks
from peergrad.utils import ClosedError, NetworkError

logger = logging.getLogger("peergrad.optim")

POLL_SECONDS = 0.2
STORE_POLL_SECONDS = 0.01
FIRST_WARNING_SECONDS = 10.0
WARNING_SECONDS = 30.0
# When a rank is killed, the others have this long to say that it was not they.
ROLL_CALL_SECONDS = 1.0
CONNECT_SECONDS = 60.0
NO_TIMEOUT = timedelta(days=3650)


class RankGroup:
    """This is a gloo group of our own, since the user's may be NCCL and gives up in minutes.

    It is not registered with `torch.distributed`, so it leaves the user's groups and their names
    alone. Its threads end with the last reference to it or to one of its collectives. So no local
    variable holds either, which a traceback would keep alive.
    """

    def __init__(self, group: "dist.ProcessGroup") -> None:
        """Returns once all the ranks have come."""
        self.members = dist.get_process_group_ranks(group)
        self.rank = dist.get_rank()
        self.end: RankFailure | None = None
        """Once the group is closed, this says why."""
        self.epoch = 0
        """This many calls have failed."""
        self._others = [each for each in self.members if each != self.rank]
        self._process = os.getpid()
        self._pending: deque[tuple[Any, Any]] = deque()
        """These collectives have yet to be waited for. Each comes with its result."""
        self._finished = 0
        self._gloo: Any = None
        self._notes = RankNotes(group)
        try:
            # Nothing can end gloo's own wait, and a rank may have given up during our first one.
            for _ in range(2):
                self._notes.write(f"reached/{self.rank}", b"%d" % self._finished)
                self._wait(self._have_all_come, lambda: None)
                self._finished += 1
            self._connect()
        except BaseException as error:
            self.close(RankFailure.of(error, self.rank))
            raise

    @property
    def is_idle(self) -> bool:
        return not self._pending

    @property
    def is_inherited(self) -> bool:
        """If so, this is a forked child, which has none of the group's threads."""
        return os.getpid() != self._process

    def start(self, collective: Callable[[Any], Any], result: Any = None) -> None:
        """`collective` starts one on the gloo backend that it is given."""
        self.require_open()
        try:
            self._pending.append((collective(self._gloo), result))
        except BaseException as error:  # We cannot know whether it has started.
            self.close(RankFailure.of(error, self.rank))
            raise

    def finish(self, on_delay: Callable[[], None] = lambda: None) -> Any:
        """Waits for the oldest collective, and returns its result. `on_delay` may raise."""
        self._wait(self._has_finished, on_delay)
        self._finished += 1
        return self._pending.popleft()[1]

    def peek(self, seconds: float) -> Any:
        """Returns the result of the latest collective, or None unless it has one in time."""
        with suppress(RuntimeError, IndexError):
            self._pending[-1][0].wait(timedelta(seconds=seconds))
            return self._pending[-1][1]
        return None

    def post_failure(self, failure: RankFailure) -> None:
        self._notes.write(f"failure/{self.epoch}", failure.encode())

    def posted_failure(self) -> RankFailure | None:
        """Returns what has ended this epoch on some rank."""
        return self._read_failure(f"failure/{self.epoch}")

    def require_open(self) -> None:
        if self.end is not None:
            raise self.end.error()

    def close(self, why: RankFailure) -> None:
        """Ends the waits of all the ranks, which then raise `why`."""
        if self.end is None:
            self.end = why
            if self._notes.read("end") is None:
                self._notes.write("end", why.encode())
            if (cause := self.posted_failure()) is not None:  # Its rank has gone before we came.
                self.end = why._replace(message=f"{why.message}, after {cause.message}")
        self._disconnect()
        self._notes.close()

    def _connect(self) -> None:
        """It has a timeout, since a rank that cannot be reached waits for the others to do so."""
        index, size = self.members.index(self.rank), len(self.members)
        timeout = timedelta(seconds=CONNECT_SECONDS)
        try:
            with keeping_out_of_forks():
                self._gloo = dist.ProcessGroupGloo(self._notes.store, index, size, timeout)
        except RuntimeError as error:
            raise NetworkError(
                "the ranks could not connect over gloo, which a peer uses beside its process "
                "group; set GLOO_SOCKET_IFNAME on each machine to the network interface that "
                f"reaches the others, such as eth0 (gloo says: {error})"
            ) from None
        self._gloo._set_default_timeout(NO_TIMEOUT)  # noqa: SLF001

    def _have_all_come(self) -> bool:
        time.sleep(STORE_POLL_SECONDS)
        if self._notes.store is None:
            raise self._lose_contact()
        return not self._late_ranks()

    def _has_finished(self) -> bool:
        # `close` on another thread may empty the queue.
        with suppress(RuntimeError, IndexError):
            with suppress(RuntimeError):  # A timeout is of the same type as a failure.
                self._pending[0][0].wait(timedelta(seconds=POLL_SECONDS))
            return bool(self._pending[0][0].is_completed() and self._pending[0][0].wait())
        raise self._lose_contact()

    def _wait(self, is_over: Callable[[], bool], on_delay: Callable[[], None]) -> None:
        began, warn_after, polls, end = time.monotonic(), FIRST_WARNING_SECONDS, 0, None
        while not is_over():
            # A note counts only after one more poll, since its rank may have done its part first.
            if end is not None:
                self.close(end)
            self.require_open()
            on_delay()
            end = self._read_failure("end")
            if (polls := polls + 1) == 1:
                self._notes.write(f"reached/{self.rank}", b"%d" % self._finished)
            if (seconds := time.monotonic() - began) >= warn_after:
                warn_after = seconds + WARNING_SECONDS
                late = [] if self._notes.is_stuck else self._late_ranks()
                logger.warning(
                    "rank %d has waited %d s for %s; all ranks must make the same calls",
                    self.rank,
                    seconds,
                    name_ranks(late) or name_ranks(self._others, "or"),
                )

    def _late_ranks(self) -> list[int]:
        reached = {each: int(self._notes.read(f"reached/{each}") or -1) for each in self._others}
        return [each for each, count in reached.items() if count < self._finished]

    def _lose_contact(self) -> BaseException:
        """Closes the group, and returns an error that names the rank which has gone."""
        self.require_open()
        self._notes.write(f"alive/{self.rank}", b"1")
        self._disconnect()  # Only the neighbours of a rank see it go.
        give_up_at = time.monotonic() + ROLL_CALL_SECONDS
        while (end := self._read_failure("end")) is None:
            silent = [each for each in self._others if not self._notes.read(f"alive/{each}")]
            if len(silent) <= 1 or time.monotonic() > give_up_at:
                who = name_ranks(silent or self._others, "or")
                end = RankFailure(ClosedError, f"{who} has exited, or cannot be reached")
                break
            time.sleep(STORE_POLL_SECONDS)
        self.close(end)
        return (self.end or end).error()

    def _disconnect(self) -> None:
        # gloo cannot cancel a collective, and would wait for it. But it closes all its connections
        # when a receive times out, and that fails every collective.
        for index, member in enumerate(self.members):
            if self._gloo is not None and member != self.rank:
                with suppress(RuntimeError):
                    nothing = [torch.empty(1, device="cpu")]
                    self._gloo.recv(nothing, index, 0).wait(timedelta(milliseconds=1))
        self._gloo = None
        self._pending.clear()

    def _read_failure(self, key: str) -> RankFailure | None:
        data = self._notes.read(key)
        return None if data is None else RankFailure.decode(data)
