"""Runs the forward and backward passes of one module, so that no request can harm another.

A backward request needs nothing from the server of its forward pass, since it can be repeated from
its inputs and its seed. The graph of a pass that ran alone is kept only to save that time.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from peergrad.averaging import CodecChoice, Device, EncodedTree, is_out_of_memory
from peergrad.optim import digest_of_state
from peergrad.remote._execution._batching import NotBatchedError, join, part
from peergrad.remote._execution._isolation import Buffers, ModuleView, counting_saved_bytes
from peergrad.remote._execution._randomness import Randomness, kind_of_generator
from peergrad.remote._execution._trainer import Trainer
from peergrad.remote._protocol._exchange import Answer
from peergrad.remote._trees import tensors_in, with_tensors
from peergrad.remote._wire_pb2 import Pass, Provenance, Reply, Request
from peergrad.utils import InternalError, UsageError, drop_tracebacks

logger = logging.getLogger("peergrad.remote")

MAX_ERROR_CHARACTERS = 2000
AUTOCAST_DTYPES = {"": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(eq=False, kw_only=True)
class Graph:
    """Holds a forward pass that has run, ready for its backward pass."""

    leaves: list[torch.Tensor]
    """These are the inputs that need a gradient."""
    outputs: Any
    buffers: Buffers
    stamp: object
    nbytes: int


@dataclass(eq=False, kw_only=True)
class Job:
    """Holds a request that has arrived whole."""

    module: "ServedModule"
    request: Request
    codec: CodecChoice
    inputs: EncodedTree
    gradients: EncodedTree | None = None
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
        self._randomness = Randomness()
        self._stamp: object = None
        self._has_warned = False
        self.weights = b""
        """It is the digest of a frozen module, as of its last batch."""

    @property
    def is_trained(self) -> bool:
        return self._trainer is not None

    def look(self) -> ModuleView:
        view = ModuleView(self.module)
        if view.stamp != self._stamp and not self.is_trained:
            tensors = [*view.parameters, *view.buffers.values()]
            self.weights = digest_of_state([repr(self.module), view.stamp[1], tensors])
        self._stamp = view.stamp
        return view

    def run(self, jobs: Sequence[Job]) -> list[Answer]:
        """If anything goes wrong with several together, each is run alone."""
        if len(jobs) > 1:
            try:
                if self._may_join(jobs, view := self.look()):
                    return self._run(jobs, view)
            except InternalError:
                raise
            except BaseException as error:
                self._warn_if_never_batched(error)
                drop_tracebacks(error)
        return [self._run_alone(job) for job in jobs]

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
            text = str(error)[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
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
        graph, has_drawn = self._trace(jobs, view)
        outputs = tensors_in(graph.outputs)
        differentiable = [index for index, each in enumerate(outputs) if each.requires_grad]
        is_pinned = has_drawn and not self.is_trained
        generator = kind_of_generator(view.device) if is_pinned else ""
        provenance = Provenance(weights=self.weights, generator=generator)
        # A weight that is returned as it is may be stepped while it is being sent.
        own = (each.clone() if _is_weight(each) else each for each in outputs)
        trees = self._encode(jobs, "outputs", with_tensors(graph.outputs, own))
        if len(jobs) == 1 and differentiable:
            jobs[0].graph = graph
        reply = partial(Reply, differentiable=differentiable, has_drawn=has_drawn)
        return [Answer(reply(provenance=provenance), [tree]) for tree in trees]

    def _backward(self, jobs: Sequence[Job], view: ModuleView) -> list[Answer]:
        graph = jobs[0].graph
        for job in jobs:
            job.graph = None
        if len(jobs) > 1 or graph is None or graph.stamp != view.stamp:
            del graph
            graph, _ = self._trace(jobs, view)
        ids, trainer = [job.request.backward_id for job in jobs], self._trainer
        if trainer is not None and ids[0] in trainer.counted:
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
            # Activation checkpointing runs parts of the module again here.
            with view.isolated(training=jobs[0].request.call.training):
                outputs, gradients = zip(*pairs, strict=True)
                torch.autograd.backward(outputs, gradients, inputs=wanted)

    def _trace(self, jobs: Sequence[Job], view: ModuleView) -> tuple[Graph, bool]:
        """Runs the module, and tells whether it has drawn random numbers."""
        call = jobs[0].request.call
        inputs = join([_decode(job.inputs, "inputs", view) for job in jobs], self.batch_dim or 0)
        needs_graph = call.expects_backward and (self.is_trained or bool(call.differentiable))

        def trace() -> Graph:
            tensors = tensors_in(inputs)
            for index in call.differentiable if needs_graph else ():
                tensors[index] = tensors[index].detach().requires_grad_()
            with (
                view.isolated(training=call.training) as buffers,
                torch.set_grad_enabled(needs_graph),
                _autocast(call, view.device),
                counting_saved_bytes() if needs_graph else nullcontext(list[int]()) as sizes,
            ):
                # The module may change its inputs in place, and we may need them again.
                arguments, keywords = with_tensors(inputs, (each.clone() for each in tensors))
                outputs = self.module(*arguments, **keywords)
            held = [*tensors, *tensors_in(outputs), *buffers.values()]
            return Graph(
                leaves=[each for each in tensors if each.requires_grad],
                outputs=outputs,
                buffers=buffers if self.is_trained else {},
                stamp=view.stamp,
                nbytes=sum(sizes) + sum(e.numel() * e.itemsize for e in held if e is not None),
            )

        seed = call.seed if len(jobs) == 1 else None
        return self._randomness.run(trace, view.device, call.training, seed)

    def _encode(self, jobs: Sequence[Job], role: str, tree: Any) -> list[EncodedTree]:
        parts = part(tree, [job.rows for job in jobs], self.batch_dim or 0)
        try:
            return [
                EncodedTree.of({role: each}, job.codec)
                for job, each in zip(jobs, parts, strict=True)
            ]
        except UsageError as error:
            raise UsageError(f"its {role} cannot be sent: {error}") from None

    def _warn_if_never_batched(self, error: BaseException) -> None:
        if isinstance(error, NotBatchedError) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%r runs its requests one by one, since an output lacks the rows of batch_dim=%d",
                self.name,
                self.batch_dim,
            )


def _decode(tree: EncodedTree, role: str, view: ModuleView) -> Any:
    return tree.decode(view.device).unpack()[role]


def _autocast(call: Pass, device: torch.device) -> torch.autocast | nullcontext[None]:
    dtype = AUTOCAST_DTYPES[call.autocast]
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def _is_weight(tensor: torch.Tensor) -> bool:
    return any(isinstance(each, nn.Parameter) for each in (tensor, tensor._base))  # noqa: SLF001


def _require_working(device: torch.device) -> None:
    """After a failed assertion in a kernel, such as for a bad index, all else would fail too."""
    if (ours := Device.of(device)).has_streams:
        try:
            ours.record_event().synchronize()
        except RuntimeError as error:
            text = f"the ModuleServer has stopped, since {device} has failed: {error}"
            raise InternalError(text) from None
