"""Runs a strategy's `communicate`, and encodes what it yields where the tensors are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from peergrad.averaging import Device, EncodedTensors, Fence, copy_across, copy_to_host, move
from peergrad.optim._exchange._carry_over import CarriedErrors, CarryOver
from peergrad.optim._exchange._pool import RankPool
from peergrad.optim._replica._norms import are_finite
from peergrad.optim._runner._results import BadResultError, form_of
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim._state._pieces import cut_into_pieces
from peergrad.optim.strategy import Communication, RoundInputs, TensorSpec


class Outgoing:
    """This gives the tensors of each collective of one round.

    A round with one collective, as most have, is encoded at once and a tensor at a time. Then only
    its payloads are left, and no other thread needs the device but to copy those out.
    """

    def __init__(
        self,
        strategy: StrategyRunner,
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
        self._strategy, self._carry_over, self._pool = strategy, carry_over, pool
        self._errors = self._new_errors = carry_over.errors_for(inputs.step, self.plan)
        self._local_state: Any = None
        self._communication: Communication | None = None
        self._inputs: RoundInputs | None = None
        self._only: EncodedTensors | None = None
        if self.plan.earlier or not strategy.manages_memory:
            inputs = replace(inputs, tensors=list(map(self._placed, _drain(inputs.tensors))))
        self._must_be_finite = (
            not strategy.manages_memory and bool(self.samples) and _are_finite(inputs.tensors)
        )
        strategy.prepare(inputs)
        if self.plan.earlier:
            self._inputs, self._fence = inputs, Fence(inputs.tensors)
            self.uses_device = not all(each.is_cpu for each in inputs.tensors)
        else:
            self._communication = strategy.communicate(inputs)
            self._only = self._last(self._send(None))

    def begin(self) -> list[torch.Tensor] | EncodedTensors:
        """Returns the first collective. Only the last one is encoded."""
        if self._only is not None:
            return self._only
        assert self._inputs is not None
        with self._fence.in_order():
            self._communication, self.earlier = self._strategy.communicate(self._inputs), []
            return self._next(self._send(None))

    def resume(self) -> list[torch.Tensor] | EncodedTensors:
        with self._fence.in_order():
            kept = self.earlier[-1]
            lent = kept if self._strategy.manages_memory else list(map(self._placed, kept))
            tensors = self._send(list(lent))
            # It may have changed them in place.
            copy_across(pair for pair in zip(kept, lent, strict=True) if pair[0] is not pair[1])
            return self._next(tensors)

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
            self._refuse("yields more collectives than it has planned")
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

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns it where the strategy works, which may be on a worker thread."""
        if not self._strategy.manages_memory:
            return move(tensor, self._strategy.model.device)
        is_for_host = self._pool.is_sharded or Device.of(tensor.device).is_single_threaded
        return move(tensor, torch.device("cpu")) if is_for_host else tensor

    def _keep_errors(self) -> None:
        self._errors.tensors, self._errors.samples = self._new_errors.tensors, self.samples

    def _send(self, means: Any) -> Sequence[torch.Tensor] | None:
        """Returns what the algorithm yields next, unless it returns."""
        assert self._communication is not None
        with self._strategy.blaming("communicate"):
            try:
                tensors = self._communication.send(means)
            except StopIteration as end:
                self._local_state = end.value
                return None
            if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
                raise BadResultError(f"yields a {type(tensors).__name__}, not a list of tensors")
            if self._strategy.manages_memory:
                return tensors if isinstance(tensors, Sequence) else list(tensors)
            # It may go on using them, and we may overwrite them.
            copies = [_copy_of(each) for each in tensors]
            if self._must_be_finite and not _are_finite(copies):
                raise BadResultError("yields NaNs or infinities, although its inputs are finite")
            return copies

    def _checked(
        self, tensors: Sequence[torch.Tensor] | None, specs: Sequence[TensorSpec]
    ) -> Iterator[torch.Tensor]:
        """It checks their number at once, and each one's form as that is taken."""
        what = f"does not yield the planned tensors for collective {len(self.earlier) + 1}"
        if tensors is None:
            self._refuse(f"{what}: it has returned")
        if len(tensors) != len(specs):
            self._refuse(f"{what}: it yields {len(tensors)}, not {len(specs)}")

        def check(position: int, tensor: object) -> torch.Tensor:
            given = form_of(tensor) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            if not isinstance(tensor, torch.Tensor) or given != form_of(specs[position]):
                self._refuse(
                    f"{what}: tensor {position} is {given}, not {form_of(specs[position])}"
                )
            return tensor

        return map(check, range(len(specs)), _drain(tensors))

    def _refuse(self, what: str) -> NoReturn:
        self._strategy.refuse("communicate", what)


def _are_finite(tensors: Iterable[Any]) -> bool:
    dense = [each for each in tensors if isinstance(each, torch.Tensor) and not each.is_sparse]
    return not dense or bool(are_finite(dense, dense[0].device))


def _copy_of(given: Any) -> Any:
    is_dense = isinstance(given, torch.Tensor) and not given.is_sparse
    return move(given, given.device, copy=True) if is_dense else given


def _drain(tensors: Sequence[torch.Tensor]) -> Iterable[torch.Tensor]:
    return tensors.drain() if isinstance(tensors, LazyTensors) else tensors
