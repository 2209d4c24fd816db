"""Defines the `torch.optim.Optimizer` that users hold."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

import torch
from torch.nn.parallel import DistributedDataParallel

from peergrad.averaging import Device, RoundResult
from peergrad.dht import DHT
from peergrad.optim._api._join_guard import JoinGuard
from peergrad.optim._api._lockstep import Lockstep, start_local_state
from peergrad.optim._api._port import OptimizerPort
from peergrad.optim._api._rank import leave_run, start_rank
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
from peergrad.optim._edits._watch import EditedError
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.optim._ledger._ledger import Metric
from peergrad.optim._local._local_state import Batch
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._local._scheduler_guard import SchedulerGuard
from peergrad.optim._progress._summary import RunStatus
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._step._options import MemberOptions
from peergrad.optim.strategy import Strategy
from peergrad.utils import ProcessOwner, UsageError, require_flag, require_int, require_number


class Optimizer(torch.optim.Optimizer):
    """This wraps a torch optimizer, so that all the peers of a run train one model together.

    If the run is already under way, the constructor loads its weights and optimizer state. After
    that they change only inside `step`, `finish` and `load_state_dict`, and while a
    `SwarmDataLoader` waits for data.

    Call it from one thread. Closing the DHT closes it, and so does dropping the last reference to
    it. A DHT holds one optimizer, helper or tracker of each run. A round that fails raises nothing,
    because it is tried again.

    Args:
        optimizer: The inner optimizer, or a list of several that have no parameter in common, such
            as `[muon, adamw]`. Their `param_groups` and `state` are this one's too.
        dht: Where the peers find each other. With `process_group`, only its first rank needs one.
        run_id: What the peers of a run have in common.
        strategy: What to average and when, such as `Synchronous(target_batch_size=4096)` or
            `DiLoCo(inner_steps=100, codec="int4")`.
        batch_size: The number of samples behind each `step` on this rank, unless it is given there,
            or by a `SwarmDataLoader` or an `AdaptiveDataLoader`.
        model: With it, the buffers are shared, and a joining peer gets the frozen parameters.
        scheduler: A scheduler of the inner optimizer, or a list. It advances with that one's steps.
            `ReduceLROnPlateau` instead takes each value that `submit_metric` has agreed on.
        total_steps: The run finishes there. They count as the scheduler's steps do, so with local
            steps they are inner steps, and the run goes on to the end of that round.
        checkpoint_dir: The peer resumes from this folder, unless the live run is further on. It
            saves there now and then, at `close` and at the end, and keeps the last three.
        shared_state: Objects with `state_dict` and `load_state_dict`, by name, such as an EMA.
            Joining peers and checkpoints get them. Change them only in `on_step`.
        begins_run: Pass False if the model's weights are only placeholders. The constructor then
            waits until another peer has begun the run.
        min_peers: A step waits until this many peers, counting this one, take part.
        max_grad_norm: Clips the gradient of each inner step, as `clip_grad_norm_` would.
        overlap: Runs each round during the next batches. Mean gradients are then one step stale.
        offload: Keeps the inner optimizer's state, and fp32 master weights, on the CPU.
        on_step: Gets this object after each global step, replayed ones too, under `no_grad`. The
            model then holds the agreed weights, and what it does to them is part of the step. It
            must do the same on every peer.
        process_group: The `torch.distributed` ranks that make up this peer, under DDP or FSDP2.
            They must all make the same calls.
        name: What monitors call this peer.
        verbose: Logs one line a step.
    """

    # `GradScaler.step` then calls `step` for every batch, with `grad_scale` and `found_inf` set on
    # this object. Skipping the call would keep a peer out of the rounds while its scale settles.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizers,
        dht: DHT | None,
        *,
        run_id: str,
        strategy: Strategy,
        batch_size: int | None = None,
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
        process_group: "torch.distributed.ProcessGroup | None" = None,
        name: str | None = None,
        verbose: bool = False,
    ) -> None:
        self._has_closed = self._is_changing = self._wants_end = False
        self._process = ProcessOwner()
        self._ranks = ranks = Ranks(process_group)
        with ExitStack() as on_error:
            on_error.callback(ranks.close, "could not build its Optimizer")
            with ranks.call("Optimizer()"):
                self._batch_size = _require_batch_size(batch_size)
                options = MemberOptions(
                    run_id=run_id,
                    name=name,
                    min_peers=min_peers,
                    begins_run=require_flag("begins_run", begins_run),
                    verbose=require_flag("verbose", verbose),
                    checkpoint_dir=checkpoint_dir,
                )
                hook = bind_on_step(on_step, self)
                config = RunConfig(strategy, max_grad_norm, overlap, total_steps)
                require_flag("offload", offload)
                replica = Replica(
                    optimizer, model, scheduler, offload=offload, shared_state=shared_state
                )
                if process_group is None:
                    _require_one_rank(replica, model)
                self._inner = replica.optimizer
                super().__init__(replica.optimizer.param_groups, replica.optimizer.defaults)
                lockstep = Lockstep(ranks)
                self._local = local = start_local_state(replica, config, lockstep, random_of(dht))
                local.set_hook(hook)
                self._rank = start_rank(local, lockstep, dht, options)
                on_error.callback(self._rank.close)
                self._port = OptimizerPort(local, self._rank, ranks)
                self._scheduler_guard = SchedulerGuard(replica, per_batch=local.takes_local_steps)
                self._join_guard = JoinGuard()
                self._user_group = process_group
                with self._changing_state():  # It comes last, since replayed steps may call us.
                    self._arrive()
            on_error.pop_all()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """They are the inner optimizer's own."""
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, _: list[dict[str, Any]]) -> None:
        """torch's constructor assigns it."""

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """It is the inner optimizer's own."""
        return self._inner.state

    @state.setter
    def state(self, _: defaultdict[torch.Tensor, Any]) -> None:
        """torch's constructor assigns it."""

    @property
    def global_step(self) -> int:
        """The swarm has had this many rounds, as far as this peer's weights go."""
        self._process.require("Optimizer")  # A worker's copy would stay at the step of its fork.
        return self._local.history.step

    @property
    def finished(self) -> bool:
        """The run has ended, and this peer holds its final state."""
        self._process.require("Optimizer")
        return self._local.history.is_final

    @property
    def metric(self) -> Metric | None:
        """This is the latest value that the peers have agreed on through `submit_metric`."""
        self._process.require("Optimizer")
        return self._local.ledger.metric

    @property
    def last_round(self) -> RoundResult | None:
        """This is the round behind the latest step, whose weights are sample counts.

        It is None before the first step, and if the state was loaded and not stepped to.
        """
        self._process.require("Optimizer")
        return self._local.last_round

    def step(
        self, closure: Callable[[], Any] | None = None, *, batch_size: int | None = None
    ) -> Any:
        """Counts the current gradients as a mean over `batch_size` samples.

        With `LocalSGD` or `DiLoCo`, that is a step of our own weights. Most calls then return at
        once. When the swarm has done enough, this one waits for the round and takes the global
        step. If the swarm has moved on without us, it catches up and drops our samples. After
        Ctrl-C the round goes on, and the next call finishes it. Once the run has finished, it
        changes nothing.
        """
        with self._local.owner.take_over("Optimizer"), self._rank.call("step()"):
            try:
                return self._step(closure, _require_batch_size(batch_size))
            except BaseException:
                # `GradScaler` removes these only if the call returns, and would use a stale scale.
                for name in "grad_scale", "found_inf":
                    vars(self).pop(name, None)
                raise

    def finish(self) -> None:
        """Ends the run for all its peers, and returns once this one holds the final state.

        With local steps, a last round takes in everybody's work. Otherwise no further step is
        taken. Inside `on_step` or `agreed_weights()`, the run ends as soon as that is over.
        """
        with self._local.owner.take_over("Optimizer"):
            self._rank.require_open("Optimizer")
            self._rank.wish_for_end()
            self._wants_end = not self._is_changing and self._local.agreed_model.is_held
            if not (self._is_changing or self._wants_end):
                with self._taking_part("finish()"):
                    self._rank.finish()

    def submit_metric(self, value: float | torch.Tensor) -> None:
        """Offers this peer's value of a metric, such as a validation loss, at `global_step`.

        The next step makes the mean of the peers' values the run's `metric`, and gives that to a
        `ReduceLROnPlateau` and `on_step`. A value for a step that has one already is ignored. With
        several ranks, only the first one's counts.
        """
        self._rank.submit_metric(require_values({"the metric": value})["the metric"])

    def publish(self, /, **values: float | torch.Tensor) -> None:
        """Shows values to the run's monitors, signed, as in `opt.publish(loss=loss)`.

        It never waits for the network, so it may follow every batch. Monitors get the mean of the
        calls at the latest step. With several ranks, only the first one's count.

        A value is a number or a tensor of one element, whose reading waits for its device. A peer
        may use up to 32 names.
        """
        self._rank.publish(require_values(values))

    def status(self) -> RunStatus:
        """Returns how the run is going. It never waits, and any thread may ask."""
        return self._rank.status()

    def state_dict(self, *, save_frozen: bool | None = None) -> dict[str, Any]:
        """Returns the weights, inner optimizer, scheduler and history of the latest step.

        As in torch, it shares its tensors with them. It loads with `weights_only=True`. Under
        FSDP2, all ranks must call it, and only the first gets the sharded tensors. It raises
        `UsageError` while the model holds other weights than the step left, such as an EMA's.

        With `save_frozen=False`, which is the default for a PEFT model, it leaves out the frozen
        weights that are still as the program built them. It then loads only on top of those.
        """
        self._process.require("Optimizer")
        with self._gathering("state_dict()"):
            return self._local.checkpoint(save_frozen)

    def agreed_weights(self) -> AbstractContextManager[None]:
        """Within the block, the model holds the weights and buffers that `state_dict()` gives.

        Evaluate or export the model there. With local steps, this peer's own weights wait on the
        CPU meanwhile, and come back afterwards. Under FSDP2, all ranks must enter the block. Like
        `state_dict`, it raises while the weights are edited.
        """
        self._process.require("Optimizer")
        return self._holding_agreed_weights()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes back to a saved step, weights included. One that does not fit changes nothing.

        The history with the most samples wins, so peers that are behind it follow this one. To go
        back from a later step while its peers are alive, use a new `run_id`.
        """
        with (
            self._local.owner.take_over("Optimizer"),
            self._rank.call("load_state_dict()"),
            self._changing_state(),
        ):
            self._rank.load(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Trains more of `model`'s parameters. Call it at the same `global_step` on all peers.

        It does nothing if this peer has loaded that very group with the run's state. Of several
        inner optimizers, the last gets the group.
        """
        if not hasattr(self, "_local"):  # torch's constructor calls it, with the inner groups.
            return
        with self._local.owner.take_over("Optimizer"):
            self._local.add_group(param_group)

    def close(self, *, timeout: float = CLOSE_SECONDS) -> None:
        """Saves to `checkpoint_dir`, and leaves the run. The model keeps its weights.

        While a live peer lacks a step that no staying peer holds, it waits for up to `timeout`
        seconds, unless an exception is being handled. Ctrl-C and `SystemExit` count as such only
        under FSDP2.
        """
        timeout = require_number("timeout", timeout, allow_zero=True)
        if not self._process.is_current():
            return
        has_closed_before, self._has_closed = self._has_closed, True
        with ExitStack() as closing:
            closing.callback(self._ranks.close)
            closing.callback(self._rank.close)
            if not has_closed_before:
                leave_run(self._rank, self._local, self._ranks, timeout)
        # With overlap, the buffers are a step ahead of the weights.
        if not has_closed_before and self._local.config.overlap:
            self._local.agreed_model.keep(over_local_steps=False)

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("a peer cannot be copied or pickled; save its state_dict() instead")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _arrive(self) -> None:
        """The adapters override it, to resume from their framework's checkpoint."""
        self._rank.arrive()

    def _step(self, closure: Callable[[], Any] | None, given: int | None) -> Any:
        self._require_changeable()
        if Device.of(self._local.replica.parameters[0].device).is_capturing:
            raise UsageError(
                "step() cannot be captured in a CUDA graph, whose replays would never reach the"
                " swarm; capture the forward and backward passes, and call step() after each replay"
            )
        self._scheduler_guard.check(self, self.global_step)
        if self._ranks.count > 1:
            self._join_guard.check()
        with self._changing_state():
            if closure is not None:  # Its own collectives would wait for a rank that has failed.
                self._ranks.barrier("the closure")
            with torch.enable_grad():
                loss = None if closure is None else closure()
            scale = getattr(self, "grad_scale", None)
            has_overflowed = getattr(self, "found_inf", False)
            self._port.note_step(has_scaler=scale is not None)
            loaded, positions = self._port.take_batches()
            # A rank may have none of the samples of a batch that the loader has dealt.
            samples = given or (loaded if positions else loaded or self._batch_size)
            if samples is None and self._local.lease.terms is None:
                raise UsageError("batch_size is not known; pass it to Optimizer() or to step()")
            if samples is None and not self.finished:
                raise UsageError("step() was called twice for one batch of the SwarmDataLoader")
            batch = Batch(samples or 0, 1.0 if scale is None else scale, has_overflowed, positions)
            self._rank.step(batch)
        return loss

    def _require_changeable(self) -> None:
        self._rank.require_open("Optimizer")
        if self._local.agreed_model.is_held:
            raise UsageError(
                "step() and load_state_dict() cannot be called in agreed_weights() or on_step"
            )

    @contextmanager
    def _changing_state(self) -> Iterator[None]:
        self._require_changeable()
        was_changing, self._is_changing = self._is_changing, True
        try:
            yield
        finally:
            self._is_changing = was_changing
            self._scheduler_guard.accept()

    @contextmanager
    def _taking_part(self, call: str) -> Iterator[None]:
        """The block may take steps, though it brings no batch."""
        with self._local.owner.take_over("Optimizer"), self._rank.call(call):
            self._require_changeable()
            self._scheduler_guard.check(self, self.global_step)
            with self._changing_state():
                yield

    @contextmanager
    def _gathering(self, call: str) -> Iterator[None]:
        """The block reads the state. If that is sharded, it does so on all ranks or on none."""
        if self._ranks.count == 1 or not self._local.replica.is_sharded:
            yield
        elif self._has_closed:  # Only the user's group is left.
            ours = self._local.history.digest, self._local.watch.why_not_sealed()
            states: list[Any] = [ours] * self._ranks.count
            torch.distributed.all_gather_object(states, ours, self._user_group)
            _require_one_step([digest for digest, _ in states])
            if causes := [cause for _, cause in states if cause]:
                raise EditedError(causes[0])
            yield
        else:
            with self._rank.call(call):
                _require_one_step(self._ranks.collect(call, self._local.history.digest))
                yield
                self._ranks.barrier(f"the end of {call}")

    @contextmanager
    def _holding_agreed_weights(self, *, allow_edits: bool = False) -> Iterator[None]:
        with ExitStack() as block:
            with self._gathering("agreed_weights()"):
                block.enter_context(self._local.agreed_model.hold(allow_edits=allow_edits))
            yield
        if self._wants_end:
            self.finish()


def port_of(optimizer: Optimizer) -> OptimizerPort:
    return optimizer._port  # noqa: SLF001


def use_loader(optimizer: Optimizer, terms: LeaseTerms) -> None:
    """Has the peer ask for leases from now on."""
    with optimizer._taking_part("the loader"):  # noqa: SLF001
        port_of(optimizer).use_loader(terms)


def wait_for_lease(optimizer: Optimizer) -> None:
    """Returns once the peer's lease has more to draw, or the run has finished."""
    with optimizer._taking_part("the loader"):  # noqa: SLF001
        port_of(optimizer).wait_for_lease()


def _require_batch_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else require_int("batch_size", batch_size, minimum=1)


def _require_one_rank(replica: Replica, model: torch.nn.Module | None) -> None:
    modules = () if model is None else model.modules()
    wrappers = (each for each in modules if isinstance(each, DistributedDataParallel))
    if replica.is_sharded or any(wrapper.process_group.size() > 1 for wrapper in wrappers):
        raise UsageError(
            "the model spans several ranks, which must be one peer; pass "
            "process_group=torch.distributed.group.WORLD on all of them"
        )


def _require_one_step(digests: list[bytes]) -> None:
    if len(set(digests)) > 1:
        raise UsageError(
            "a step was cut short on some of the ranks, so their shards are not of one step; "
            "save another peer's state"
        )
