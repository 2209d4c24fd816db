"""Makes the blocking calls behind `Optimizer` and `Helper`, on each of a peer's ranks."""

import math
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace

import torch

from peergrad.dht import DHT
from peergrad.optim._api._lockstep import Lockstep
from peergrad.optim._api._siblings import should_give_way, siblings_of
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.optim._local._local_state import Batch, LocalState
from peergrad.optim._local._quota import Quota
from peergrad.optim._progress._summary import RunStatus
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._step._driver import StepDriver, Waits
from peergrad.optim._step._options import MemberOptions
from peergrad.optim._step._run_driver import RunDriver
from peergrad.utils import ClosedError, InternalError, ProcessOwner, UsageError

# A wait that never woke would miss Ctrl-C, the failure of another rank, and the joiners that need
# a sharded snapshot.
WAKE_SECONDS = 0.1
# Two runs in one loop may cross at every step, and each time the other peer waits for this.
WAKE_FOR_SIBLINGS_SECONDS = 0.01


class FirstRank:
    """A peer's first rank, or only one, talks to the swarm. It leaves the run if it is dropped."""

    quota: Quota
    """It is as of the last call, so that it is the same on all ranks."""

    def __init__(
        self, local: LocalState, lockstep: Lockstep, dht: DHT | None, options: MemberOptions
    ) -> None:
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a DHT, not {type(dht).__name__}")
        self._local = local
        self._lockstep = lockstep
        self._ranks = lockstep.ranks
        self._why_left: str | None = None
        self._peer = str(dht.peer_id)
        self._driver = RunDriver(local, dht.core, dht.node.submit, options)
        self.close = dht.node.adopt(self._driver.service, owner=self)
        try:
            self._finish()
        except BaseException:
            self.close()
            raise

    @property
    def has_joined(self) -> bool:
        return self._driver.has_joined

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """An error in the block is raised on all ranks. If it sets them apart, we leave the run."""
        is_outermost = not self._ranks.is_in_call
        try:
            with self._ranks.call(name, lambda: self._local.history.digest):
                yield
        except BaseException as error:
            if is_outermost and self._ranks.count > 1:
                self._recover_or_leave(error)
            raise

    def require_usable(self) -> None:
        """Raises in a forked child, and once a task that we need has died."""
        self._driver.service.raise_if_unusable()

    def require_open(self, what: str) -> None:
        self.require_usable()
        if self._why_left is not None:
            raise ClosedError(
                f"this peer has left the run, since its ranks failed apart ({self._why_left}); "
                "build a new Optimizer on all of them"
            )
        if self._driver.service.closed:
            raise ClosedError(f"the {what} is closed")

    def arrive(self, checkpoint: object = None) -> None:
        """Joins the run, and returns once we have its state."""
        self._drive(lambda: self._driver.arrive(checkpoint), siblings=siblings_of(self._driver))

    def finish(self) -> None:
        self._drive(self._driver.finish)

    def wish_for_end(self) -> None:
        self._driver.wish_for_end()

    def use_loader(self, terms: LeaseTerms) -> None:
        self._drive(lambda: self._driver.use_loader(replace(terms, holder=self._peer)))

    def wait_for_lease(self) -> None:
        self._drive(self._driver.wait_for_lease)

    def submit_metric(self, value: float) -> None:
        self.require_usable()
        self._driver.submit_metric(value)

    def leave(self, seconds: float, *, with_ranks: bool) -> None:
        """Saves, and waits for the peers that depend on this one. `close` must follow."""
        if with_ranks:
            self._drive(lambda: self._driver.leave(seconds))
            return
        for future in self._driver.leave(seconds):
            with suppress(TimeoutError, CancelledError):
                future.exception(WAKE_SECONDS)

    def step(self, batch: Batch) -> None:
        self._drive(lambda: self._driver.step(batch), siblings=siblings_of(self._driver))

    def help(self, timeout: float | None) -> None:
        self._drive(self._driver.help, math.inf if timeout is None else timeout)

    def load(self, checkpoint: object) -> None:
        self._drive(lambda: self._driver.load(self._local.read_checkpoint(checkpoint)))

    def publish(self, values: Mapping[str, float]) -> None:
        self.require_usable()
        self._driver.publish(values)

    def status(self) -> RunStatus:
        self.require_usable()
        return self._driver.status()

    def _drive(
        self,
        call: Callable[[], Waits],
        timeout: float = math.inf,
        siblings: Sequence[StepDriver] = (),
    ) -> None:
        give_up_at = time.monotonic() + timeout
        wake = WAKE_FOR_SIBLINGS_SECONDS if siblings else WAKE_SECONDS
        # Tensors that are made in inference mode could never be stepped outside it.
        with self._lockstep.leading(), torch.inference_mode(False):
            for future in call():
                if (seconds := give_up_at - time.monotonic()) <= 0:
                    break
                # Unlike `concurrent.futures.wait`, this reports a node's thread that is blocked.
                with suppress(TimeoutError, CancelledError):
                    future.exception(min(seconds, wake))
                if not future.done():
                    if any(should_give_way(self._driver, each) for each in siblings):
                        break
                    self._lockstep.tell("waiting")
        self._finish()

    def _finish(self) -> None:
        self.quota = self._driver.quota(self._ranks.count)
        if self._ranks.count > 1:
            self._lockstep.finish(self.status(), self.quota)

    def _recover_or_leave(self, error: BaseException) -> None:
        was_in_command, self._lockstep.is_in_command = self._lockstep.is_in_command, False
        if self._ranks.is_cut_off or (was_in_command and not self._ranks.failed_alike):
            self._why_left = self._why_left or str(error) or type(error).__name__
            self.close()


class OtherRank:
    """A rank other than the first does what the first tells it to, until each call has ended."""

    def __init__(self, local: LocalState, lockstep: Lockstep) -> None:
        self._local = local
        self._lockstep = lockstep
        self._process = ProcessOwner()
        self._is_closed = False
        self._follow()

    def call(self, name: str) -> AbstractContextManager[None]:
        return self._lockstep.ranks.call(name, lambda: self._local.history.digest)

    def require_open(self, what: str) -> None:
        self._process.require(what)
        if self._is_closed:
            raise ClosedError(f"the {what} is closed")

    def arrive(self, checkpoint: object = None) -> None:
        self._follow()

    def finish(self) -> None:
        self._follow()

    def wish_for_end(self) -> None:
        """The first rank speaks for the peer."""

    def use_loader(self, terms: LeaseTerms) -> None:
        self._follow()

    def wait_for_lease(self) -> None:
        self._follow()

    def submit_metric(self, value: float) -> None:
        self._process.require("Optimizer")

    def leave(self, seconds: float, *, with_ranks: bool) -> None:
        if with_ranks:
            self._follow()

    def step(self, batch: Batch) -> None:
        if not self._local.history.is_final:
            with torch.inference_mode(False):
                self._local.add_batch(batch)
        self._follow()

    def load(self, checkpoint: object) -> None:
        """Ignores `checkpoint`, since the first rank sends us the one that it was given."""
        self._local.checkpoints.follow_read()
        self._follow()

    def publish(self, values: Mapping[str, float]) -> None:
        """The first rank speaks for the peer."""
        self._process.require("Optimizer")

    def status(self) -> RunStatus:
        self._process.require("Optimizer")
        local = self._local
        return replace(self._status, step=local.history.step, last_round=local.last_round)

    def close(self) -> None:
        self._is_closed = True

    def _follow(self) -> None:
        with torch.inference_mode(False):
            self._status, self.quota = self._lockstep.follow(self._local)


def start_rank(
    local: LocalState, lockstep: Lockstep, dht: DHT | None, options: MemberOptions
) -> FirstRank | OtherRank:
    """The other ranks are told if it is dropped, or if the process ends without closing it."""
    ranks = lockstep.ranks
    rank = (
        FirstRank(local, lockstep, dht, options) if ranks.is_first else OtherRank(local, lockstep)
    )
    if ranks.count > 1:
        weakref.finalize(rank, _leave, ranks, ProcessOwner())
    return rank


def leave_run(rank: FirstRank | OtherRank, local: LocalState, ranks: Ranks, timeout: float) -> None:
    """Does what comes before `close`. While an error is being handled, it waits for nobody."""
    # Ctrl-C and a signal's `sys.exit` are how runs are stopped, so they get the usual wait.
    is_orderly = isinstance(sys.exception(), SystemExit | KeyboardInterrupt | None)
    seconds = timeout if is_orderly and not local.source.is_torn else 0
    # A state that is sharded can be saved and served only by all ranks together.
    with_ranks = ranks.count > 1 and local.replica.is_sharded
    if with_ranks and (sys.exception() or ranks.is_cut_off or ranks.is_in_call):
        return
    # Another thread may be in a call, the ranks may have parted, or a task may have died.
    with (
        suppress(UsageError, InternalError),
        local.owner.take_over("Optimizer"),
        rank.call("close()") if with_ranks else nullcontext(),
    ):
        rank.leave(seconds, with_ranks=with_ranks)


def _leave(ranks: Ranks, process: ProcessOwner) -> None:
    if process.is_current():
        ranks.close("has exited, or dropped its Optimizer", lingers=False)
