"""Defines `Helper`, a peer that does not train."""

from collections.abc import Callable
from typing import Any, Self

import torch

from peergrad.dht import DHT
from peergrad.optim._api._lockstep import Lockstep
from peergrad.optim._api._rank import FirstRank, leave_run
from peergrad.optim._arguments import (
    CLOSE_SECONDS,
    Folder,
    Optimizers,
    Schedule,
    SharedObjects,
    bind_on_step,
    random_of,
    require_values,
)
from peergrad.optim._ledger._ledger import Metric
from peergrad.optim._local._local_state import LocalState
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._progress._summary import RunStatus
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._step._options import MemberOptions
from peergrad.optim.strategy import Strategy
from peergrad.utils import ProcessOwner, UsageError, require_flag, require_number


class Helper:
    """A helper reduces a shard of each round, and keeps the state beyond the trainers' lives.

    It takes each step with its own model and optimizer, on any device, and needs no data. Build
    them as the trainers do, and pass what they pass to `Optimizer`. It never begins a run with
    its own weights: it waits for a trainer, unless it gets a checkpoint.
    """

    def __init__(
        self,
        optimizer: Optimizers,
        dht: DHT,
        *,
        run_id: str,
        strategy: Strategy,
        model: torch.nn.Module | None = None,
        scheduler: Schedule = None,
        total_steps: int | None = None,
        checkpoint_dir: Folder = None,
        shared_state: SharedObjects = None,
        min_peers: int = 1,
        max_grad_norm: float | None = None,
        overlap: bool = False,
        offload: bool = False,
        on_step: Callable[[Self], object] | None = None,
        name: str | None = None,
        verbose: bool = False,
    ) -> None:
        self._process = ProcessOwner()
        self._has_closed = False
        require_flag("offload", offload)
        replica = Replica(optimizer, model, scheduler, offload=offload, shared_state=shared_state)
        config = RunConfig(strategy, max_grad_norm, overlap, total_steps)
        self._local = LocalState(replica, config, Ranks(), random_of(dht))
        self._local.set_hook(bind_on_step(on_step, self))
        options = MemberOptions(
            run_id=run_id,
            name=name,
            min_peers=min_peers,
            is_helper=True,
            verbose=require_flag("verbose", verbose),
            checkpoint_dir=checkpoint_dir,
        )
        self._rank = FirstRank(self._local, Lockstep(Ranks()), dht, options)
        try:
            with self._local.owner.take_over("Helper"):
                self._rank.arrive()
        except BaseException:
            self._rank.close()
            raise

    @property
    def global_step(self) -> int:
        return self._local.history.step

    @property
    def finished(self) -> bool:
        """See `Optimizer.finished`. A helper that stays serves the final state to latecomers."""
        return self._local.history.is_final

    @property
    def metric(self) -> Metric | None:
        """See `Optimizer.metric`."""
        return self._local.ledger.metric

    def finish(self) -> None:
        """Has the next `step`, or the one that is under way, end the run for all its peers."""
        self._rank.require_open("Helper")
        self._rank.wish_for_end()

    def step(self, timeout: float | None = None) -> bool:
        """Helps until the state has moved on, and returns False if `timeout` seconds pass first.

        Call it in a loop. Between calls the state is served, but no round is joined. Once the run
        has finished, it returns False at once, unless it has a `timeout` to wait for.
        """
        if timeout is not None:
            timeout = require_number("timeout", timeout)
        self._rank.require_open("Helper")
        with self._local.owner.take_over("Helper"):
            before = self._local.history
            if timeout is not None or not before.is_final:
                self._rank.help(timeout)
            return self._local.history is not before

    def publish(self, /, **values: float | torch.Tensor) -> None:
        """See `Optimizer.publish`."""
        self._rank.publish(require_values(values))

    def status(self) -> RunStatus:
        return self._rank.status()

    def state_dict(self, *, save_frozen: bool | None = None) -> dict[str, Any]:
        """See `Optimizer.state_dict`."""
        self._process.require("Helper")
        if not self._rank.has_joined:
            raise UsageError("this helper has yet to get the state of a run; call step() first")
        return self._local.checkpoint(save_frozen)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """See `Optimizer.load_state_dict`."""
        self._rank.require_open("Helper")
        with self._local.owner.take_over("Helper"):
            self._rank.load(state_dict)

    def close(self, *, timeout: float = CLOSE_SECONDS) -> None:
        """See `Optimizer.close`."""
        timeout = require_number("timeout", timeout, allow_zero=True)
        has_closed_before, self._has_closed = self._has_closed, True
        try:
            if not has_closed_before:
                leave_run(self._rank, self._local, Ranks(), timeout)
        finally:
            self._rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
