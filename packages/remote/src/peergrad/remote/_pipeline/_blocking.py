"""`Pipeline` is the blocking twin of `AsyncPipeline`, and computes on the caller's thread."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self, TypeVar, Unpack

import torch
from torch import nn

from peergrad.dht import DHT
from peergrad.remote._pipeline._core import AsyncPipeline
from peergrad.remote._pipeline._settings import PipelineOptions
from peergrad.utils import ClosedError, InternalError, ProcessOwner, UsageError, require_number

T = TypeVar("T")

CLOSE_SECONDS = 60.0
# A wait with no timeout would miss a signal that goes to another thread.
_SIGNAL_CHECK_SECONDS = 0.1


class _RunningCall(NamedTuple):
    """This thread is waiting for that future."""

    future: Future[Any]
    thread: int


class _CallerThread:
    """It is an `Offload`, whose work is done by whichever thread is waiting in `serve`."""

    def __init__(self) -> None:
        self._queue = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()

    def __call__(self, function: Callable[[], T]) -> Awaitable[T]:
        self._queue.put((function, future := Future[T]()))
        return asyncio.wrap_future(future)

    def serve(self, call: Future[Any]) -> None:
        call.add_done_callback(lambda _: self._queue.put(None))
        while not call.done():
            with contextlib.suppress(Empty):
                self._run(self._queue.get(timeout=_SIGNAL_CHECK_SECONDS))

    @staticmethod
    def _run(work: tuple[Callable[[], Any], Future[Any]] | None) -> None:
        if work is not None and work[1].set_running_or_notify_cancel():
            try:
                work[1].set_result(work[0]())
            except Exception as error:
                work[1].set_exception(error)


class Pipeline:
    """Trains a model that is split into stages, of which this peer builds and holds only one.

    Every peer runs the same script. The constructor builds a stage, and loads its state if the run
    is under way. Each step is that of one process on the micro-batches that have counted, on every
    stage or on none. The computing is done inside the calls, on their thread and under their
    autocast, so call it from one thread at a time.

    Args:
        dht: Where the peers find each other.
        run_id: What the peers of a run have in common.
        stages: For each stage, a function that builds its module on its device. A module gets the
            last one's output: a tuple or list as its arguments, and a dict as its keywords.
        loss: Gets the last stage's output and the targets, and returns their mean loss. That is
            weighted by the rows of the first input tensor, unless it returns `(mean, count)`.
        optimizer: Gets a stage's module, and returns its torch optimizer, or a list of them.
        strategy: `Synchronous`, with the rows of a step, and the codec for the gradients that a
            stage's replicas average.
        stage: The stage that this peer holds. By default it takes the one that most needs it, and
            moves when the bottleneck does.
        codec: How activations and their gradients travel. Other tensors always stay exact.
        tied: For each weight that stages share, its name in each, as in
            `[{0: "embedding.weight", -1: "head.weight"}]`. It begins as the first stage's.
        scheduler: Gets what `optimizer` returned, and returns its scheduler, or a list of them.
        max_grad_norm: Clips each step's gradient by its norm over all the stages.
        total_steps: The run finishes there.
        checkpoint_dir: The peer saves its stage there now and then, at the same steps as all the
            others, and at `close` and the end. The run resumes from the peers' folders.
        max_in_flight: The most forward passes that may wait for their backward ones, by default
            16. The peer keeps only as many as it takes to stay busy.
        max_kept_bytes: The most to keep on the host of what was sent in a step, so that another
            replica can repeat a lost one's part. By default 1 GiB.
        name: What monitors call this peer.
    """

    def __init__(self, dht: DHT, **options: Unpack[PipelineOptions]) -> None:
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a DHT, not {type(dht).__name__}")
        self._node, self._thread, self._process = dht.node, _CallerThread(), ProcessOwner()
        self._in_call = threading.Lock()
        self._running: _RunningCall | None = None
        self._core = AsyncPipeline(dht.core, self._thread, **options)
        self.batch_feed = self._core.batch_feed
        self._close_core = self._node.adopt(self._core, owner=self)
        try:
            self._run(self._core.arrive)
        except BaseException:
            self._close_core()
            raise

    @property
    def stage(self) -> int:
        """This peer holds this stage now. With `stage=None`, a call may change it."""
        return self._core.stage

    @property
    def module(self) -> nn.Module:
        """It is that of `stage`. Only the pipeline may change its weights."""
        return self._core.module

    @property
    def global_step(self) -> int:
        """The run has taken this many steps, as far as this peer's weights go."""
        return self._core.global_step

    @property
    def finished(self) -> bool:
        """The run has ended, and this peer holds the final state of its stage."""
        return self._core.finished

    def step(self, batches: Iterable[Any] | None = None) -> float | None:
        """Works until the next global step, and returns its mean loss, if there has been a step.

        Only the first stage reads `batches`, each of which is a pair `(inputs, targets)`. Given the
        same object again, it reads on. If that runs out, the step is short, and the next begins it
        anew. A peer that has missed steps catches up instead. Once the run has finished, this
        changes nothing.
        """
        return self._run(lambda: self._core.step(batches))

    def evaluate(self, batches: Iterable[Any] | None = None) -> float:
        """Returns the mean loss over `batches` in eval mode, the same on every peer.

        Peers that call it at one step must give the same data, which one peer of the first stage
        reads. If none of those calls it, this warns and returns NaN after the next step.
        """
        return self._run(lambda: self._core.evaluate(batches))

    def gather_state_dict(self, *, sequential: bool = False) -> dict[str, Any]:
        """Returns the weights of all the stages at the latest step, on the CPU.

        One peer may call it alone, and the run waits meanwhile. The names are the stages' own, or
        with `sequential` those of `nn.Sequential(*stages)`.
        """
        return self._run(lambda: self._core.gather_state_dict(sequential=sequential))

    def finish(self) -> None:
        """Ends the run for all its peers, with no further step."""
        self._run(self._core.finish)

    def submit_metric(self, value: float | torch.Tensor) -> None:
        """Offers a value for `ReduceLROnPlateau`, which the next step gives the peers' mean."""
        self._core.submit_metric(value)

    def publish(self, /, **values: float | torch.Tensor) -> None:
        """Shows values to the run's monitors, as `Optimizer.publish` does. The loss is there."""
        self._core.publish(**values)

    def close(self, *, timeout: float = CLOSE_SECONDS) -> None:
        """Saves to `checkpoint_dir`, and leaves the run. The module keeps its weights.

        The last holder of a stage waits up to `timeout` seconds for the other peers to close, or to
        download it, unless an exception is being handled. A download that has begun may finish.
        """
        timeout = require_number("timeout", timeout, allow_zero=True)
        if not self._process.is_current():
            return
        waiting = 0.0 if sys.exception() else timeout
        try:
            with contextlib.suppress(ClosedError, InternalError):
                if (running := self._running) is None:
                    self._run(lambda: self._core.leave(waiting))
                elif running.thread == threading.get_ident():  # A signal's handler has called us.
                    self._cut_short(running.future)
                    self._serve(self._node.submit(self._core.leave(0.0)))
        finally:
            self._close_core()

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("a peer cannot be copied or pickled; use gather_state_dict() instead")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._process.require("Pipeline")
        if not self._in_call.acquire(blocking=False):
            raise UsageError("another call of this Pipeline is still running")
        try:
            self._running = _RunningCall(self._node.submit(call()), threading.get_ident())
            result: T = self._serve(self._running.future)
            return result
        except CancelledError:
            raise ClosedError("the Pipeline was closed during the call") from None
        finally:
            self._running = None
            self._in_call.release()

    def _serve(self, future: Future[T]) -> T:
        try:
            with torch.inference_mode(False):
                self._thread.serve(future)
        except BaseException:
            self._cut_short(future)
            raise
        return future.result()

    def _cut_short(self, future: Future[Any]) -> None:
        future.cancel()
        with contextlib.suppress(ClosedError, InternalError):
            self._node.run(self._core.wait_for_last_call())
