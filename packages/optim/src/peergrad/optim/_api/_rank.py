"""Makes the blocking calls behind `Optimizer` and `Helper`, on each of a peer's ranks."""

import concurrent.futures
import math
import time
from collections.abc import Callable, Mapping

import torch

from peergrad.dht import DHT
from peergrad.optim._api._lockstep import failing_together, finish, follow
from peergrad.optim._local._local_state import Batch, LocalState
from peergrad.optim._local._quota import Quota
from peergrad.optim._progress._summary import RunStatus
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._step._driver import StepDriver, Waits
from peergrad.optim._step._options import MemberOptions
from peergrad.utils import UsageError

# A wait that never woke would miss Ctrl-C, and the joiners that need a sharded snapshot.
WAKE_SECONDS = 0.1


class FirstRank:
    """A peer's first rank, or only one, talks to the swarm. It leaves the run if it is dropped."""

    quota: Quota
    """It is as of the last call, so that it is the same on all ranks."""

    def __init__(
        self,
        local: LocalState,
        ranks: Ranks,
        dht: DHT | None,
        *,
        run_id: str,
        name: str | None,
        min_peers: int,
        verbose: bool,
        is_helper: bool = False,
        begins_run: bool = True,
    ) -> None:
        self._local = local
        self._ranks = ranks
        with failing_together(ranks):
            if not isinstance(dht, DHT):
                raise UsageError(f"dht must be a DHT, not {type(dht).__name__}")
            options = MemberOptions(
                run_id=run_id,
                name=name,
                min_peers=min_peers,
                is_helper=is_helper,
                begins_run=begins_run,
                verbose=verbose,
            )
            self._driver = StepDriver(local, dht.core, dht.node.submit, options)
            self.close = dht.node.adopt(self._driver.service, owner=self)
        if not is_helper:
            try:
                self._drive(self._driver.arrive)
            except BaseException:
                self.close()
                raise

    @property
    def closed(self) -> bool:
        return self._driver.service.closed

    @property
    def has_joined(self) -> bool:
        return self._driver.has_joined

    def step(self, batch: Batch) -> None:
        self._drive(lambda: self._driver.step(batch))

    def help(self, timeout: float | None) -> None:
        self._drive(self._driver.help, math.inf if timeout is None else timeout)

    def load(self, checkpoint: object) -> None:
        self._drive(lambda: self._driver.load(self._local.read_checkpoint(checkpoint)))

    def publish(self, values: Mapping[str, float]) -> None:
        self._driver.publish(values)

    def status(self) -> RunStatus:
        return self._driver.status()

    def _drive(self, call: Callable[[], Waits], timeout: float = math.inf) -> None:
        give_up_at = time.monotonic() + timeout
        # Tensors that are made in inference mode could never be stepped outside it.
        with failing_together(self._ranks), torch.inference_mode(False):
            for future in call():
                if (seconds := give_up_at - time.monotonic()) <= 0:
                    break
                concurrent.futures.wait([future], min(seconds, WAKE_SECONDS))
        self.quota = self._driver.quota(self._ranks.count)
        if self._ranks.count > 1:
            finish(self._ranks, self.status(), self.quota)


class OtherRank:
    """A rank other than the first does what the first tells it to, until each call has ended."""

    def __init__(self, local: LocalState, ranks: Ranks) -> None:
        self._local = local
        self._ranks = ranks
        self._status, self.quota = follow(local, ranks)
        self.closed = False

    def step(self, batch: Batch) -> None:
        with torch.inference_mode(False):
            self._local.add_batch(batch)
            self._status, self.quota = follow(self._local, self._ranks)

    def load(self, checkpoint: object) -> None:
        """Ignores `checkpoint`, since the first rank sends us the one that it was given."""
        with torch.inference_mode(False):
            self._status, self.quota = follow(self._local, self._ranks)

    def publish(self, values: Mapping[str, float]) -> None:
        """The first rank speaks for the peer."""

    def status(self) -> RunStatus:
        return self._status

    def close(self) -> None:
        self.closed = True
