"""Defines what `Optimizer` and `Helper` are, for a simulation."""

import asyncio
from collections.abc import Callable
from typing import Any, Self

import torch

from peergrad.averaging import RoundResult
from peergrad.dht import AsyncDHT
from peergrad.optim._arguments import (
    CLOSE_SECONDS,
    Folder,
    Optimizers,
    Schedule,
    SharedObjects,
    bind_on_step,
    require_values,
)
from peergrad.optim._ledger._ledger import Metric
from peergrad.optim._local._local_state import Batch, LocalState
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._progress._summary import RunStatus
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._state import digest_of
from peergrad.optim._step._driver import ClientCall, Waits
from peergrad.optim._step._limits import StepLimits
from peergrad.optim._step._options import MemberOptions
from peergrad.optim._step._run_driver import RunDriver
from peergrad.optim.strategy import Strategy
from peergrad.p2p.testing import Host
from peergrad.utils import ClosedError, UsageError, require_flag, require_int

# A peer that waits must still take the snapshots that joiners ask for.
WAKE_SECONDS = 1.0


class SimulatedPeer:
    """Runs one peer on a simulated host. Its calls are awaited where an `Optimizer`'s block.

    A batch takes no virtual time, so sleep for as long as it should. Run the loop with
    `host.spawn`, so that it stops when the host does.

    Args:
        optimizer: The inner optimizer.
        dht: A started `AsyncDHT` on a node of `host`.
        host: The machine that the peer runs on.
        is_helper: Makes it a `Helper`, whose loop calls `help` in place of `step`.

    The other arguments are those of `Optimizer`.
    """

    def __init__(
        self,
        optimizer: Optimizers,
        dht: AsyncDHT,
        *,
        host: Host,
        run_id: str,
        strategy: Strategy,
        model: torch.nn.Module | None = None,
        scheduler: Schedule = None,
        total_steps: int | None = None,
        checkpoint_dir: Folder = None,
        shared_state: SharedObjects = None,
        begins_run: bool = True,
        min_peers: int = 1,
        max_grad_norm: float | None = None,
        overlap: bool = False,
        offload: bool = False,
        on_step: Callable[[Self], object] | None = None,
        name: str | None = None,
        is_helper: bool = False,
        _limits: StepLimits | None = None,
        _runner: type[StrategyRunner] = StrategyRunner,
    ) -> None:
        if not (isinstance(dht, AsyncDHT) and isinstance(host, Host) and dht.node in host.nodes):
            raise UsageError("dht must be an AsyncDHT whose node `host.start_node` has made")
        self._host = host
        self._is_helper = require_flag("is_helper", is_helper)
        require_flag("offload", offload)
        replica = Replica(optimizer, model, scheduler, offload=offload, shared_state=shared_state)
        config = RunConfig(strategy, max_grad_norm, overlap, total_steps)
        self._local = LocalState(replica, config, Ranks(), host.runtime.random, runner=_runner)
        self._local.set_hook(bind_on_step(on_step, self))
        options = MemberOptions(
            run_id=run_id,
            name=name,
            min_peers=min_peers,
            is_helper=is_helper,
            begins_run=require_flag("begins_run", begins_run),
            checkpoint_dir=checkpoint_dir,
            limits=_limits or StepLimits(),
        )
        self._driver = RunDriver(self._local, dht, self._submit, options)
        self._has_started = False

    @property
    def global_step(self) -> int:
        return self._local.history.step

    @property
    def finished(self) -> bool:
        return self._local.history.is_final

    @property
    def metric(self) -> Metric | None:
        return self._local.ledger.metric

    @property
    def last_round(self) -> RoundResult | None:
        return self._local.last_round

    @property
    def in_round(self) -> bool:
        """Tells whether the peer is in a group now, which is the hardest moment for a fault."""
        return self._has_started and self._driver.in_round

    async def start(self) -> Self:
        """Joins the run or begins it, as the constructor of an `Optimizer` does."""
        await self._host.spawn(self._driver.service.start())
        self._has_started = True
        try:
            await self._drive(self._driver.arrive)
        except Exception:
            await self._driver.service.close()
            raise
        return self

    async def step(self, *, batch_size: int) -> None:
        """See `Optimizer.step`."""
        if self._is_helper:
            raise UsageError("a helper takes no batches; call help()")
        batch = Batch(require_int("batch_size", batch_size, minimum=1))
        await self._drive(lambda: self._driver.step(batch))

    async def finish(self) -> None:
        """See `Optimizer.finish`. It cannot be awaited in `on_step`."""
        await self._drive(self._driver.finish)

    def submit_metric(self, value: float | torch.Tensor) -> None:
        """See `Optimizer.submit_metric`."""
        self._driver.submit_metric(require_values({"the metric": value})["the metric"])

    async def help(self) -> None:
        """Takes part with no samples until the state has moved on, as `Helper.step` does."""
        await self._drive(self._driver.help)

    def publish(self, /, **values: float | torch.Tensor) -> None:
        """See `Optimizer.publish`."""
        self._driver.publish(require_values(values))

    def status(self) -> RunStatus:
        """See `Optimizer.status`."""
        self._require_started()
        return self._driver.status()

    def state_dict(self, *, save_frozen: bool | None = None) -> dict[str, Any]:
        """See `Optimizer.state_dict`."""
        return self._local.checkpoint(save_frozen)

    async def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """See `Optimizer.load_state_dict`."""
        await self._drive(lambda: self._driver.load(self._local.read_checkpoint(state_dict)))

    def shared_digest(self) -> bytes:
        """Returns a hash of all that must be equal on peers that have taken the same steps."""
        return digest_of(self._local.source.snapshot().state)

    async def close(self, *, timeout: float = CLOSE_SECONDS) -> None:
        """See `Optimizer.close`. The simulation closes any peer that is left."""
        try:
            if self._has_started and not self._driver.service.closed:
                await self._drive(lambda: self._driver.leave(timeout))
        finally:
            await self._driver.service.close()

    def _require_started(self) -> None:
        if not self._has_started:
            raise ClosedError("start the SimulatedPeer first, with `await peer.start()`")

    async def _drive(self, call: Callable[[], Waits]) -> None:
        self._require_started()
        if self._driver.service.closed:
            raise ClosedError("the SimulatedPeer is closed")
        waits: Any = call()  # They are the tasks of `_submit`.
        for task in waits:
            await asyncio.wait([task], timeout=WAKE_SECONDS)

    def _submit(self, call: ClientCall) -> Any:
        task = self._host.spawn(call)
        # Like a thread's future, it must not log an error that nobody has asked it for.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task
