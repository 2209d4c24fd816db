"""Defines what this peer brings to a step, and turns the step's result into a round."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from peergrad.averaging import RoundResult, keeping_subnormals
from peergrad.optim._edits._patches import Patches
from peergrad.optim._local._carry_over import CarryOver
from peergrad.optim._local._kept_means import keep
from peergrad.optim._local._round_metadata import RoundMetadata, Voter
from peergrad.optim._local._updates import Round
from peergrad.optim._state._history import History
from peergrad.optim._state._tree import decode_tree
from peergrad.optim._strategy._algorithm import (
    Algorithm,
    Communication,
    RoundInputs,
)
from peergrad.optim._strategy._model import TensorSpec
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, UsageError


@dataclass(frozen=True, eq=False, kw_only=True)
class Collective:
    """A collective is one call of `AsyncAverager.average`, which leaves the means in `tensors`."""

    tensors: list[torch.Tensor]
    options: Mapping[str, Any]
    """They are keyword arguments of that call."""
    is_last: bool
    """The commit of the last collective is the commit of the step."""


class Contribution:
    """A contribution is what this peer brings to a step, as a sequence of collectives.

    `LocalState` makes it and adds its metadata. From then on, any one thread at a time may use it.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        inputs: RoundInputs,
        carry_over: CarryOver,
        options: Mapping[str, Any],
        *,
        trainable: bytes,
        metadata: RoundMetadata,
        can_take: Callable[[object, object], bool],
    ) -> None:
        """The last collective gets `options`: the buffers, and the error feedback.

        `can_take` tells whether another member's replacement of a buffer is well formed.
        """
        self.samples = inputs.samples
        self.trainable = trainable
        self.dense_bytes = sum(tensor.nbytes for tensor in inputs.tensors)
        """It takes a pass over this many bytes to prepare the collectives."""
        self.nbytes = self.dense_bytes + sum(each.nbytes for each in options["buffers"])
        """This includes the buffers."""
        self.metadata = metadata
        self.patches: Patches = {}
        self.voter = Voter(metadata.edit, has_samples=bool(self.samples))
        self._can_take = can_take
        self._algorithm, self._inputs, self._carry_over = algorithm, inputs, carry_over
        self._options = options
        self._communication: Communication | None = None
        self._collectives: list[Collective] = []
        """These have been handed out since `begin`."""

    @property
    def weights_digest(self) -> bytes | None:
        """Our weights have this digest, if this is a step at which peers compare them."""
        return self.metadata.weights_digest

    def begin(self) -> Collective:
        """Returns the first collective. If the step falls through, call it again to start over."""
        self._communication, self._collectives = self._algorithm.communicate(self._inputs), []
        return self._next(next(self._communication, None))

    def resume(self, result: RoundResult) -> Collective:
        """Returns the next collective, once one that is not the last has committed."""
        assert not self._collectives[-1].is_last
        # The algorithm may change the means, and must then leave the same bits on every peer.
        return self._next(keeping_subnormals(self._send_means)[0])

    def conclude(self, parent: History, result: RoundResult, us: PeerId) -> "Round":
        """Returns the step's round, once the last collective has committed."""
        *earlier, last = self._collectives
        assert last.is_last
        surplus, local_state = self._send_means()
        if surplus is not None:
            raise self._misuse("yields more collectives than it has planned")
        if result.weights.get(us):
            self._carry_over.local_state = local_state
        means = {index: self._options["buffers"][index] for index in result.changed}
        return Round.after(
            parent,
            result,
            trainable=self.trainable,
            means=[
                *(mean for each in earlier for mean in each.tensors),
                *keep(last.tensors, result),
            ],
            buffers=dict(sorted((means | self._replacements_in(result)).items())),
            patches=self.patches,
        )

    def _replacements_in(self, result: RoundResult) -> dict[int, Any]:
        """Those of the contributor with the most samples win. All peers ignore malformed ones."""
        found: dict[int, Any] = {}
        for peer in sorted(result.attachments, key=lambda p: (result.weights.get(p, 0), p)):
            with suppress(ProtocolError):
                if isinstance(theirs := decode_tree(result.attachments[peer]), dict):
                    found |= {i: each for i, each in theirs.items() if self._can_take(i, each)}
        return found

    def _send_means(self) -> tuple[list[torch.Tensor] | None, Any]:
        """Returns what the algorithm yields next, or else what it returns."""
        assert self._communication is not None
        try:
            return self._communication.send(list(self._collectives[-1].tensors)), None
        except StopIteration as end:
            return None, end.value

    def _next(self, tensors: Sequence[torch.Tensor] | None) -> Collective:
        plan, number = self._inputs.plan, len(self._collectives)
        is_last = number == len(plan.earlier)
        specs = plan.tensors if is_last else plan.earlier[number]
        difference = "it has returned" if tensors is None else _difference(tensors, specs)
        if tensors is None or difference:
            raise self._misuse(
                f"does not yield the planned tensors for collective {number + 1}: {difference}"
            )
        options: dict[str, Any] = {"codec": [spec.codec for spec in specs]}
        if is_last:
            options |= {"keep_payloads": True, "metadata": self.metadata.to_tree(), **self._options}
        else:  # They may be the inputs themselves, which must last in case we start over.
            tensors = [each.clone() for each in tensors]
            options["metadata"] = RoundMetadata(edit=self.metadata.edit).to_tree()
        options["skip_if"] = self.voter.reason_to_skip
        self._collectives.append(
            Collective(tensors=list(tensors), options=options, is_last=is_last)
        )
        return self._collectives[-1]

    def _misuse(self, what: str) -> UsageError:
        return UsageError(f"{type(self._algorithm).__name__}.communicate {what}")


def _difference(tensors: Sequence[torch.Tensor], specs: Sequence[TensorSpec]) -> str | None:
    if len(tensors) != len(specs):
        return f"it yields {len(tensors)}, not {len(specs)}"
    for index, (tensor, spec) in enumerate(zip(tensors, specs, strict=True)):
        if (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
            given, planned = (f"{each.dtype} {list(each.shape)}" for each in (tensor, spec))
            return f"tensor {index} is {given}, not {planned}"
    return None
