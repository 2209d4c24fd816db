"""Runs a strategy's `communicate`, and encodes what it yields where the tensors are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from peergrad.averaging import Device, EncodedTensors, Fence, copy_to_host, move
from peergrad.optim._exchange._carry_over import CarriedErrors, CarryOver
from peergrad.optim._exchange._pool import RankPool
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim._state._pieces import cut_into_pieces
from peergrad.optim._strategy._algorithm import Algorithm, Communication, RoundInputs, StepSpec
from peergrad.optim._strategy._model import TensorSpec
from peergrad.utils import UsageError


class Outgoing:
    """This gives the tensors of each collective of one round.

    A round with one collective, as most have, is encoded at once and a tensor at a time. Then only
    its payloads are left, and no other thread needs the device but to copy those out.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        step: StepSpec,
        inputs: RoundInputs,
        carry_over: CarryOver,
        pool: RankPool,
    ) -> None:
        """The training thread of the first rank makes it. Then one thread at a time may use it."""
        self.plan, self.samples = inputs.plan, inputs.samples
        self.earlier: list[list[torch.Tensor]] = []
        """These collectives have been handed out since `begin`, and will hold their means."""
        self.uses_device = False
        """If so, `begin` and `resume` may wait for one."""
        self._algorithm, self._carry_over, self._pool = algorithm, carry_over, pool
        self._errors = self._new_errors = carry_over.errors_for(step, self.plan)
        self._local_state: Any = None
        self._communication: Communication | None = None
        self._inputs: RoundInputs | None = None
        self._only: EncodedTensors | None = None
        if self.plan.earlier:
            tensors = list(map(self._for_worker, _drain(inputs.tensors)))
            algorithm.prepare(inputs := replace(inputs, tensors=tensors))
            self._inputs, self._fence = inputs, Fence(tensors)
            self.uses_device = not all(each.is_cpu for each in tensors)
        else:
            algorithm.prepare(inputs)
            self._communication = algorithm.communicate(inputs)
            self._only = self._last(next(self._communication, None))

    def begin(self) -> list[torch.Tensor] | EncodedTensors:
        """Returns the first collective. Only the last one is encoded."""
        if self._only is not None:
            return self._only
        assert self._inputs is not None
        with self._fence.in_order():
            self._communication, self.earlier = self._algorithm.communicate(self._inputs), []
            return self._next(next(self._communication, None))

    def resume(self) -> list[torch.Tensor] | EncodedTensors:
        with self._fence.in_order():
            return self._next(self._send(list(self.earlier[-1])))

    def note_counted(self) -> None:
        """Call it once a round that counts our values has committed."""
        self._carry_over.local_state = self._local_state
        self._keep_errors()

    def _next(self, tensors: Sequence[torch.Tensor] | None) -> list[torch.Tensor] | EncodedTensors:
        if (number := len(self.earlier)) == len(self.plan.earlier):
            return self._last(tensors)
        # They may be the inputs themselves, which must last in case we start over.
        self.earlier.append(copy_to_host(list(self._checked(tensors, self.plan.earlier[number]))))
        return self.earlier[-1]

    def _last(self, tensors: Sequence[torch.Tensor] | None) -> EncodedTensors:
        specs = self.plan.tensors
        checked = self._checked(tensors, specs)
        if self._send([]) is not None:
            raise self._misuse("yields more collectives than it has planned")
        self._communication = None
        like = [torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in specs]
        encoded = EncodedTensors(
            like, [spec.codec for spec in specs], on_host=self._pool.is_sharded
        )
        if self.samples:
            self._encode(checked, encoded)
        return encoded

    @torch.no_grad()
    def _encode(self, tensors: Iterator[torch.Tensor], out: EncodedTensors) -> None:
        may_start_over = bool(self.plan.earlier)
        old = dict(self._errors.tensors) if may_start_over else self._errors.tensors
        new: dict[int, torch.Tensor] = {}
        for piece in cut_into_pieces(each.nbytes for each in out.like):
            errors = self._pool.gather_errors({at: old.pop(at) for at in piece if at in old})
            for position in piece:
                self._add(position, next(tensors), errors, out)
            # A worker thread cannot ask the other ranks.
            new |= errors if may_start_over else self._pool.spread_errors(errors)
            del errors  # Or the whole ones would stay while the next piece is made.
        out.finish()
        self._new_errors = CarriedErrors(new if out.not_finite is None else {}, self.samples)
        if not may_start_over:
            self._keep_errors()

    def _add(
        self,
        position: int,
        tensor: torch.Tensor,
        errors: dict[int, torch.Tensor],
        out: EncodedTensors,
    ) -> None:
        """With error feedback, the tensor takes in its old error and is left as its new one."""
        spec = self.plan.tensors[position]
        if not (spec.error_feedback and spec.is_lossy):
            out.add(tensor)
            return
        tensor = tensor.detach().to(
            torch.promote_types(tensor.dtype, torch.float32),
            copy=bool(self.plan.earlier) or not tensor.is_contiguous(),
            memory_format=torch.contiguous_format,
        )
        if position in errors:
            factor = self.plan.error_decay * self._errors.samples / self.samples
            tensor.add_(move(errors.pop(position), tensor.device), alpha=factor)
        out.add(tensor, leave_error=True)
        errors[position] = tensor

    def _for_worker(self, tensor: torch.Tensor) -> torch.Tensor:
        is_for_host = self._pool.is_sharded or Device.of(tensor.device).is_single_threaded
        return move(tensor, torch.device("cpu")) if is_for_host else tensor

    def _keep_errors(self) -> None:
        self._errors.tensors, self._errors.samples = self._new_errors.tensors, self.samples

    def _send(self, means: list[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        """Returns what the algorithm yields next, unless it returns."""
        assert self._communication is not None
        try:
            return self._communication.send(means)
        except StopIteration as end:
            self._local_state = end.value
            return None

    def _checked(
        self, tensors: Sequence[torch.Tensor] | None, specs: Sequence[TensorSpec]
    ) -> Iterator[torch.Tensor]:
        """It checks their number at once, and each one's form as that is taken."""
        what = f"does not yield the planned tensors for collective {len(self.earlier) + 1}"
        if tensors is None:
            raise self._misuse(f"{what}: it has returned")
        if len(tensors) != len(specs):
            raise self._misuse(f"{what}: it yields {len(tensors)}, not {len(specs)}")

        def check(position: int, tensor: torch.Tensor) -> torch.Tensor:
            if (tensor.shape, tensor.dtype) != ((spec := specs[position]).shape, spec.dtype):
                given, planned = (f"{each.dtype} {list(each.shape)}" for each in (tensor, spec))
                raise self._misuse(f"{what}: tensor {position} is {given}, not {planned}")
            return tensor

        return map(check, range(len(specs)), _drain(tensors))

    def _misuse(self, what: str) -> UsageError:
        return UsageError(f"{type(self._algorithm).__name__}.communicate {what}")


def _drain(tensors: Sequence[torch.Tensor]) -> Iterable[torch.Tensor]:
    return tensors.drain() if isinstance(tensors, LazyTensors) else tensors
