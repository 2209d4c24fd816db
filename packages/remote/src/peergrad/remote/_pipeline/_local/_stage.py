"""Builds this peer's stage, runs its passes, and takes its steps."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from peergrad.averaging import EncodedTree, Fence, Lossless, move
from peergrad.optim import ModelPart, tensors_in
from peergrad.remote._errors import StageError
from peergrad.remote._execution._isolation import ModuleView
from peergrad.remote._execution._randomness import kind_of_generator, seeded
from peergrad.remote._pipeline._limits import MAX_TEXT_CHARACTERS
from peergrad.remote._pipeline._local._gradients import GradientSums
from peergrad.remote._pipeline._local._parcel import VOID, Parcel, open_targets
from peergrad.remote._pipeline._rules._record import RoundRecord
from peergrad.remote._pipeline._settings import PipelineSettings
from peergrad.remote._trees import with_tensors
from peergrad.utils import ProtocolError, UsageError, deferring_signals, serialize


class SpoiltError(Exception):
    """A micro-batch has put NaN or infinity into the sums, which are of no more use."""


class MicroBatch(NamedTuple):
    """This is the user's batch, on the first stage."""

    inputs: Any
    targets: Any
    rows: int


@dataclass(frozen=True, kw_only=True)
class StageUpdate:
    """This is one stage's part of a round's result, by the indices of parameters and buffers."""

    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    buffers: dict[int, Any] = field(default_factory=dict)
    weights: dict[int, torch.Tensor] = field(default_factory=dict)
    """These tied weights are first set to the values of the first stage that has them."""

    @classmethod
    def from_tree(cls, tree: object, part: ModelPart) -> Self:
        match tree:
            case {"gradients": dict(gradients), "buffers": dict(buffers), "weights": dict(weights)}:
                shapes = {i: part.read(i).shape for i in range(len(part.parameters))}
                given = [*gradients.items(), *weights.items()]
                if all(getattr(each, "shape", None) == shapes.get(i, -1) for i, each in given):
                    return cls(gradients=gradients, buffers=buffers, weights=weights)
        raise ProtocolError("the result of a round is malformed")


class PassResult(NamedTuple):
    """On the last stage it is that of both passes, and its parcel goes back."""

    parcel: Parcel
    weight: float = 0.0
    loss: float = 0.0


class _Graph(NamedTuple):
    """A forward pass keeps this for its backward pass."""

    leaves: list[torch.Tensor]
    outputs: list[torch.Tensor]


def seed_of(run_id: str, step: int, micro_batch: int, stage: int) -> int:
    """Any replica draws the same numbers for a micro-batch, and so can repeat another's pass."""
    name = serialize([run_id, step, micro_batch, stage])
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())


class LocalStage:
    """Between two steps its weights stay as they are, so worker threads may copy them."""

    def __init__(self, settings: PipelineSettings, index: int) -> None:
        self._settings, self.index = settings, index
        self.is_last = index == len(settings.stages) - 1
        with self._naming_errors("while it was being built"):
            if not isinstance(module := settings.stages[index](), nn.Module):
                raise UsageError(f"its function returned a {type(module).__name__}, not a module")
            optimizer = settings.optimizer(module)
            scheduler = settings.scheduler(optimizer) if settings.scheduler else None
            self.part = ModelPart(module, optimizer, scheduler)
            self.ties = self._find_ties()
            """It has the index of our parameter for each tie that we are in."""
            self.gradients = GradientSums(self.part, settings.strategy)
        self.device = ModuleView(module).device
        self.generator = kind_of_generator(self.device)
        self.record: RoundRecord | None = None
        """It is None unless the weights are the run's."""
        self.fence = Fence(self.part.parameters)
        self._graphs: dict[int, _Graph] = {}

    def describe_ties(self) -> dict[int, str]:
        described = {tie: self.part.describe_training(at) for tie, at in self.ties.items()}
        return {tie: text[:MAX_TEXT_CHARACTERS] for tie, text in described.items()}

    def begin_attempt(self) -> None:
        with self._naming_errors("between two steps"):
            self.part.require_unchanged()
        self.discard_work()

    def discard_work(self) -> None:
        self._graphs = {}
        self.gradients.clear()
        self.part.restore_buffers()

    def forward(self, index: int, given: MicroBatch | Parcel, *, trains: bool) -> PassResult:
        """Raises `SpoiltError` on the last stage, which goes on to the backward pass."""
        assert self.record is not None
        seed = seed_of(self._settings.run_id, self.record.history.step, index, self.index)
        module, rows = self.part.module, given.rows
        with torch.set_grad_enabled(trains):
            inputs, leaves, targets = self._open(given)
            decoded = open_targets(targets, self.device) if self.is_last else None
            with (
                self._naming_errors("in its forward pass"),
                seeded(self.device, seed),
                nullcontext() if trains else ModuleView(module).isolated(training=False),
            ):
                try:
                    outputs = _call(module, inputs)
                    if self.is_last:
                        loss, weight = self._loss(outputs, decoded, rows)
                finally:
                    torch.clear_autocast_cache()  # The user's autocast may outlast the next step.
                if not self.is_last:
                    parcel = Parcel.of_outputs(outputs, targets, rows, self._settings.codec)
                    needed = [each for each in tensors_in(outputs) if each.requires_grad]
                    self._graphs[index] = _Graph(leaves, needed)
                    return PassResult(parcel)
            del inputs, outputs
            value = loss.item() if weight else 0.0
            if not (trains and math.isfinite(value)):
                return PassResult(VOID) if trains else PassResult(VOID, weight, value)
            scale = torch.full_like(loss, weight / self._settings.target) if weight else None
            return PassResult(self._backward(_Graph(leaves, [loss]), [scale]), weight, value)

    def backward(self, index: int, given: Parcel) -> Parcel:
        """Returns the gradients of the inputs, or raises `SpoiltError`."""
        graph = self._graphs.pop(index)
        return VOID if given.is_void else self._backward(graph, given.open_gradients(graph.outputs))

    def norm_of(self, gradients: dict[int, torch.Tensor]) -> float:
        """A tied weight counts in the first stage that has it."""
        tied = self._settings.tied
        counted_elsewhere = {at for tie, at in self.ties.items() if min(tied[tie]) != self.index}
        ours = (each for index, each in gradients.items() if index not in counted_elsewhere)
        return self.part.norm_of(ours).item()

    def apply(self, update: StageUpdate, record: RoundRecord) -> None:
        """It uses the update up. After an error the stage has no `record`."""
        metric = record.ledger.metric
        is_new = metric is not None and self.record and metric != self.record.ledger.metric
        with deferring_signals(), self._naming_errors("in its optimizer's step"), torch.no_grad():
            self.record, self._graphs = None, {}
            self.gradients.commit()
            for index, values in update.weights.items():
                self.part.write(index, values)
            self.part.set_buffers(update.buffers)
            if record.factor is not None:
                self.part.step(
                    update.gradients, record.factor, metric.value if metric and is_new else None
                )
            self.record, self.fence = record, Fence(self.part.parameters)

    def load(self, state: Any, record: RoundRecord, source: str) -> None:
        self.part.require_loadable(state, f"stage {self.index} of {source}")
        self.record = None
        self.discard_work()
        with torch.no_grad():
            self.part.load(state)
        self.record, self.fence = record, Fence(self.part.parameters)

    def _open(self, given: MicroBatch | Parcel) -> tuple[Any, list[torch.Tensor], EncodedTree]:
        if isinstance(given, Parcel):
            return *given.open_inputs(self.device), given.targets
        with self._naming_errors("for the targets of a batch"):
            targets = EncodedTree.of({"targets": given.targets}, Lossless())
        # The stage may write to its inputs, and the step may have to be repeated.
        copies = (move(each, self.device, copy=True) for each in tensors_in(given.inputs))
        return with_tensors(given.inputs, copies), [], targets

    def _loss(self, outputs: Any, targets: Any, rows: int) -> tuple[torch.Tensor, float]:
        result = self._settings.loss(outputs, targets)
        loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, rows)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            raise UsageError("loss must return a mean as a tensor of one value, or (mean, count)")
        count = count.item() if isinstance(count, torch.Tensor) else count
        if not (isinstance(count, Real) and 0 <= float(count) < math.inf):
            raise UsageError(f"the count that loss returns must be a number, not {count!r:.80}")
        if torch.is_grad_enabled() and not loss.requires_grad and count:
            raise UsageError("the loss depends on no weight that is trained")
        return loss.to(torch.promote_types(loss.dtype, torch.float32)), float(count)

    def _backward(self, graph: _Graph, gradients: list[torch.Tensor | None]) -> Parcel:
        pairs = zip(graph.outputs, gradients, strict=True)
        given = [(output, each.to(output.device)) for output, each in pairs if each is not None]
        with self._naming_errors("in its backward pass"), self.part.without_autocast():
            torch.autograd.backward([output for output, _ in given], [each for _, each in given])
        found = [leaf.grad for leaf in graph.leaves]
        with self.part.without_autocast():
            is_finite = self.part.are_finite([each for each in found if each is not None])
            if not (self.gradients.collect() and is_finite):
                raise SpoiltError
            return Parcel.of_gradients(found, self._settings.codec)

    def _find_ties(self) -> dict[int, int]:
        ties: dict[int, int] = {}
        for number, tie in enumerate(self._settings.tied):
            if (name := tie.get(self.index)) is None:
                continue
            if (index := self.part.index_of(name)) is None:
                known = ", ".join(self.part.names[:5])
                raise UsageError(f"its optimizer has no weight {name!r} to tie, but has {known}")
            if index in ties.values():
                raise UsageError(f"{name!r} is in tied twice; name all its stages in one entry")
            ties[number] = index
        return ties

    @contextmanager
    def _naming_errors(self, when: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StageError(f"stage {self.index} failed {when}: {cause}") from error


def _call(module: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return module(**inputs)
    return module(*inputs) if isinstance(inputs, list | tuple) else module(inputs)
