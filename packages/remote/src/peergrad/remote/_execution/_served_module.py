"""Runs the forward and backward passes of one module, so that no request can harm another.

A backward request needs nothing from the server of its forward pass, since it can be repeated from
its inputs and its seed. The graph of a pass that ran alone is kept only to save that time.
"""

import logging
import traceback
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from peergrad.averaging import CodecChoice, Device, EncodedTree, is_out_of_memory
from peergrad.optim import digest_of_state, tensors_in
from peergrad.remote._execution._batching import NotBatchedError, has_rows, join, part
from peergrad.remote._execution._isolation import Buffers, HeldTensors, ModuleView, Stamp, base_of
from peergrad.remote._execution._randomness import PassSeeder, kind_of_generator
from peergrad.remote._execution._trainer import Trainer
from peergrad.remote._protocol._exchange import Answer
from peergrad.remote._trees import with_tensors
from peergrad.remote._wire_pb2 import Pass, Provenance, Reply, Request
from peergrad.utils import InternalError, UsageError, drop_tracebacks

logger = logging.getLogger("peergrad.remote")

MAX_ERROR_CHARACTERS = 2000
MAX_KNOWN_LAYOUTS = 1024
AUTOCAST_DTYPES = {"": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(eq=False, kw_only=True)
class Graph:
    """Holds a forward pass that has run, ready for its backward pass."""

    leaves: list[torch.Tensor]
    """These are the inputs that need a gradient."""
    outputs: Any
    buffers: Buffers
    stamp: Stamp
    nbytes: int


@dataclass(eq=False, kw_only=True)
class Job:
    """Holds a request that has arrived whole."""

    module: "ServedModule"
    request: Request
    codec: CodecChoice
    inputs: EncodedTree
    gradients: EncodedTree | None = None
    key: Hashable | None = None
    """It is the same for jobs that may be joined."""
    rows: int = 1
    graph: Graph | None = None
    """A forward pass may leave one here, and a backward pass may bring one."""


class _NotFiniteError(Exception):
    """One of a batch's gradients is not finite, so each request must be tried alone."""


class ServedModule:
    """Only the executor's thread may call it."""

    def __init__(
        self, name: str, module: nn.Module, batch_dim: int | None, trainer: Trainer | None
    ) -> None:
        self.name, self.module, self.batch_dim = name, module, batch_dim
        self._trainer = trainer if trainer and trainer.trained_among(module.parameters()) else None
        self._seeder = PassSeeder()
        self._stamp: Stamp | None = None
        self._constants = b""
        self._has_rows: dict[Hashable, bool] = {}
        """For each kind of request that has run alone, it says whether all outputs had its rows."""
        self._has_warned = False
        self.weights = b""
        """It is the digest of a frozen module, as of its last batch."""

    @property
    def is_trained(self) -> bool:
        return self._trainer is not None

    def look(self) -> ModuleView:
        view = ModuleView(self.module)
        if not self.is_trained and not (self._stamp and view.stamp.continues(self._stamp)):
            if self._stamp is None:  # Caches among these would soon differ from server to server.
                self._constants = digest_of_state(view.constants())
            state = [repr(self.module), view.stamp.modes, self._constants, self.module.state_dict()]
            self.weights = digest_of_state(state)
        self._stamp = view.stamp
        return view

    def run(self, jobs: Sequence[Job]) -> list[Answer]:
        """If anything goes wrong with several together, each is run alone."""
        first, *others = jobs
        if others and not first.gradients and first.key not in self._has_rows:
            # A size may equal the rows by chance, but not for two numbers of rows.
            return [self._run_alone(first), *self._run_joined_or_alone(others)]
        return self._run_joined_or_alone(jobs)

    def _run_joined_or_alone(self, jobs: Sequence[Job]) -> list[Answer]:
        if len(jobs) > 1 and (jobs[0].gradients or self._may_part(jobs[0].key)):
            try:
                if self._may_join(jobs, view := self.look()):
                    return self._run(jobs, view)
            except InternalError:
                raise
            except BaseException as error:
                if isinstance(error, NotBatchedError):
                    self._has_rows[jobs[0].key] = False
                drop_tracebacks(error)
        return [self._run_alone(job) for job in jobs]

    def _may_part(self, key: Hashable) -> bool:
        if self._has_rows.get(key) is False and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%r runs requests one by one, since it returns more than tensors with their rows "
                "in batch_dim=%d",
                self.name,
                self.batch_dim,
            )
        return self._has_rows.get(key, False)

    def _note_rows(self, job: Job, outputs: Any) -> None:
        if self.batch_dim is not None and job.key is not None and job.key not in self._has_rows:
            if len(self._has_rows) >= MAX_KNOWN_LAYOUTS:
                self._has_rows.clear()
            self._has_rows[job.key] = has_rows(outputs, job.rows, self.batch_dim)

    def _may_join(self, jobs: Sequence[Job], view: ModuleView) -> bool:
        ids = [job.request.backward_id for job in jobs if job.gradients]
        counted = self._trainer.counted if self._trainer else {}
        has_repeats = len(set(ids)) < len(ids) or any(each in counted for each in ids)
        is_unfit = any(self._why_unfit(job, view) for job in jobs)
        mixes_rows = view.mixes_rows(training=jobs[0].request.call.training)
        return not (has_repeats or is_unfit or mixes_rows)

    def _run_alone(self, job: Job) -> Answer:
        view = None
        try:
            if reason := self._why_unfit(job, view := self.look()):
                return Answer(Reply(outcome=Reply.UNFIT, text=reason))
            return self._run([job], view)[0]
        except InternalError:
            raise
        except BaseException as error:  # Even `SystemExit` is only the module's answer.
            logger.debug("%r raised", self.name, exc_info=True)
            kind = "OutOfMemoryError" if is_out_of_memory(error) else type(error).__name__
            text = str(traceback.TracebackException(type(error), error, None))  # `str` may raise.
            text = text[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
            drop_tracebacks(error)
        if view is not None:
            _require_working(view.device)
        return Answer(Reply(outcome=Reply.RAISED, kind=kind, text=text))

    def _why_unfit(self, job: Job, view: ModuleView) -> str | None:
        theirs = job.request.provenance
        if job.gradients and theirs.weights != self.weights:
            return "its weights are not those of the forward pass"
        if theirs.generator and theirs.generator != (ours := kind_of_generator(view.device)):
            return f"it draws random numbers with {ours}, unlike the forward pass"
        return None

    def _run(self, jobs: Sequence[Job], view: ModuleView) -> list[Answer]:
        return self._backward(jobs, view) if jobs[0].gradients else self._forward(jobs, view)

    def _forward(self, jobs: Sequence[Job], view: ModuleView) -> list[Answer]:
        graph, draws = self._trace(jobs, view)
        if len(jobs) == 1:
            self._note_rows(jobs[0], graph.outputs)
        outputs = tensors_in(graph.outputs)
        differentiable = [index for index, each in enumerate(outputs) if each.requires_grad]
        provenance = Provenance(weights=self.weights)
        if draws and not self.is_trained:
            provenance.generator, provenance.draws = kind_of_generator(view.device), draws
        # A weight that is returned as it is may be stepped while it is being sent.
        own = (e.clone() if isinstance(base_of(e), nn.Parameter) else e for e in outputs)
        trees = self._encode(jobs, "outputs", with_tensors(graph.outputs, own))
        if len(jobs) == 1 and differentiable:
            jobs[0].graph = graph
        reply = partial(Reply, differentiable=differentiable, has_drawn=bool(draws))
        return [Answer(reply(provenance=provenance), [tree]) for tree in trees]

    def _backward(self, jobs: Sequence[Job], view: ModuleView) -> list[Answer]:
        graph = jobs[0].graph
        for job in jobs:
            job.graph = None
        if len(jobs) > 1 or graph is None or graph.stamp != view.stamp:
            del graph
            graph, draws = self._trace(jobs, view)
            if any(job.request.provenance.draws not in (b"", draws) for job in jobs):
                raise RuntimeError(
                    "the forward pass cannot be repeated, since another thread of a server's "
                    "process has drawn from torch's generator during it"
                )
        ids, trainer = [job.request.backward_id for job in jobs], self._trainer
        if trainer and (ids[0] in trainer.counted or not jobs[0].request.call.training):
            trainer = None
        weights = trainer.trained_among(view.parameters) if trainer else []
        try:
            for each in weights:
                each.grad = None
            self._differentiate(jobs, view, graph, weights)
            gradients = [each.grad for each in graph.leaves]
            trees = self._encode(jobs, "gradients", gradients)
            if trainer is None:
                return [Answer(Reply(), [tree]) for tree in trees]
            if trainer.step(weights, ids):
                view.adopt(graph.buffers)
                return [Answer(Reply(), [tree]) for tree in trees]
        finally:
            for each in weights:
                each.grad = None
        if len(jobs) > 1:
            raise _NotFiniteError
        return [Answer(Reply(text="it has not trained, since a gradient is not finite"), trees)]

    def _differentiate(
        self, jobs: Sequence[Job], view: ModuleView, graph: Graph, weights: list[nn.Parameter]
    ) -> None:
        trees = [_decode(job.gradients, "gradients", view) for job in jobs if job.gradients]
        pairs = [
            (output, gradient)
            for output, gradient in zip(
                tensors_in(graph.outputs), join(trees, self.batch_dim or 0), strict=True
            )
            if gradient is not None and output.requires_grad
        ]
        if pairs and (wanted := [*graph.leaves, *weights]):
            with (
                # Activation checkpointing runs parts of the module again here.
                view.isolated(training=jobs[0].request.call.training),
                # Autograd has one thread for a device, on which a call of ours may be waiting.
                torch.autograd.set_multithreading_enabled(False),
            ):
                outputs, gradients = zip(*pairs, strict=True)
                torch.autograd.backward(outputs, gradients, inputs=wanted)

    def _trace(self, jobs: Sequence[Job], view: ModuleView) -> tuple[Graph, bytes]:
        """Runs the module. The bytes are a digest of its random draws, or empty if it made none."""
        call = jobs[0].request.call
        inputs = join([_decode(job.inputs, "inputs", view) for job in jobs], self.batch_dim or 0)
        needs_graph = call.expects_backward and bool(
            call.differentiable or (self.is_trained and call.training)
        )

        def trace() -> Graph:
            tensors, held = tensors_in(inputs), HeldTensors()
            for index in call.differentiable if needs_graph else ():
                tensors[index] = tensors[index].detach().requires_grad_()
            with (
                view.isolated(training=call.training) as buffers,
                torch.set_grad_enabled(needs_graph),
                _autocast(call, view.device),
                held.counting_saved() if needs_graph else nullcontext(),
            ):
                # The module may change its inputs in place, and we may need them again.
                arguments, keywords = with_tensors(inputs, (each.clone() for each in tensors))
                outputs = self.module(*arguments, **keywords)
            held.add(tensors_in([tensors, outputs, list(buffers.values())]))
            return Graph(
                leaves=[each for each in tensors if each.requires_grad],
                outputs=outputs,
                buffers=buffers if self.is_trained else {},
                stamp=view.stamp,
                nbytes=held.nbytes,
            )

        seed = call.seed if len(jobs) == 1 else None
        return self._seeder.run(trace, view.device, call.training, seed)

    def _encode(self, jobs: Sequence[Job], role: str, tree: Any) -> list[EncodedTree]:
        parts = part(tree, [job.rows for job in jobs], self.batch_dim or 0)
        try:
            return [
                EncodedTree.of({role: each}, job.codec)
                for job, each in zip(jobs, parts, strict=True)
            ]
        except UsageError as error:
            raise UsageError(f"its {role} cannot be sent: {error}") from None


def _decode(tree: EncodedTree, role: str, view: ModuleView) -> Any:
    return tree.decode(view.device)[role]


def _autocast(call: Pass, device: torch.device) -> torch.autocast | nullcontext[None]:
    dtype = AUTOCAST_DTYPES[call.autocast]
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def _require_working(device: torch.device) -> None:
    """After a failed assertion in a kernel, such as for a bad index, all else would fail too."""
    if (ours := Device.of(device)).has_streams:
        try:
            ours.record_event().synchronize()
        except RuntimeError as error:
            text = f"the ModuleServer has stopped, since {device} has failed: {error}"
            raise InternalError(text) from None
